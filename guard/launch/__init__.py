"""Starts a job's workers on Ray Train, and replaces them when one dies or hangs."""
