"""The `Session` that every front end calls, and the one path from a fault to its remedy."""
