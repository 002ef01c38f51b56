"""Shows what the guard would have done on a past run, from its log. Imports no torch."""

from guard.replay.logs import Log, Selection, read_log
from guard.replay.replayer import Finding, replay

__all__ = ["Finding", "Log", "Selection", "read_log", "replay"]
