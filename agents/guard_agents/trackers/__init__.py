"""Writes incidents to the experiment trackers that the script uses. None of them is ever imported here."""
