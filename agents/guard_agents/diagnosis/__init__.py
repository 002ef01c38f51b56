"""Finds out why a step failed. Nothing here runs while the job is healthy."""
