"""Keeps the state of the latest step within reach of the workers that replace lost ones."""
