"""Checks, loads and exports any checkpoint, ours or not, without running code from it."""
