"""Restore points: what they hold, where they are kept, and the way back to one."""
