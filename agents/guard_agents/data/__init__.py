"""The position in the user's data."""
