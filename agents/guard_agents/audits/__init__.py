"""Looks for faults that break no step."""
