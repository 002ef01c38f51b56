"""Reads training logs as people have them."""

from guard.replay.logs.columns import Selection
from guard.replay.logs.log import Log, read_log
from guard.replay.logs.stretches import Stretch

__all__ = ["Log", "Selection", "Stretch", "read_log"]
