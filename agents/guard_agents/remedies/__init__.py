"""Puts the settings that the policy chose into effect."""
