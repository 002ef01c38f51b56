"""The bounds on what travels and what is kept. docs/reference/coordinator.md lists them for users."""

REQUEST_BYTES = 4 * 2**20
REPLY_BYTES = 256 * 2**20
TEXT_CHARS = 8000
"""A longer text is cut in the middle."""
LABEL_CHARS = 255
"""Ids and host names."""
RANKS = 2**17
LIVE_RUNS = 1000
KEPT_RUNS = 5000
"""Beyond these, the journal forgets the runs that were heard of longest ago."""
KEPT_STEPS = 20_000
"""Points in a run's series. Older ones are thinned out."""
KEPT_ENTRIES = 10_000
"""Per run, of each kind: incidents, faults, directives, checkpoints and orders."""
WAITING_COMMANDS = 16
