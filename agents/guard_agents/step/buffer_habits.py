"""Tells the buffers that steps change, such as statistics, from those that the script sets now and then."""

from guard_agents.model.watched import SMALL_ELEMENTS, Watched
from guard_agents.tensors.fingerprint import fingerprints

_LOOKS_IN_A_ROW = 3
_LOOK_EVERY = 64


class BufferHabits:
    """Keeps `Watched.settings`, where a step holds the script's whole loop body and so its own writes too.

    A buffer that changes in two steps in a row is a statistic, and stays one.
    """

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._steps = -1  # the first step's forward pass came before the guard
        self._looks: list[dict[str, int]] = []
        self._statistics: set[str] = set()

    def before_step(self) -> None:
        """It waits for the device in three steps of every 64, unless all buffers are statistics."""
        place = self._steps % _LOOK_EVERY
        self._steps += 1
        if place >= _LOOKS_IN_A_ROW:
            return
        buffers = self._watched.buffers()
        keys = [key for key in buffers.keys() - self._statistics if buffers[key].numel() <= SMALL_ELEMENTS]
        prints = fingerprints([buffers[key] for key in keys]) if keys else []
        self._looks.append(dict(zip(keys, prints, strict=True)))
        if len(self._looks) < _LOOKS_IN_A_ROW:
            return
        first, second, third = self._looks
        self._looks = []
        self._statistics |= {key for key in third if first.get(key) != second.get(key) != third[key]}
        self._watched.settings = third.keys() - self._statistics
