"""Decides what a fault leads to."""
