"""When the reads are made that catch no further fault, but catch one sooner or name its rank."""

from guard_agents.model.watched import Watched
from guard_agents.tensors.shards import local

_ELEMENTS = 2**28
"""About a tenth of a second of reading on a CPU."""
_ELEMENTS_PER_TENSOR = 2**14
"""What it costs to visit one, however small."""
_FEWEST_STEPS = 8


class Vigilance:
    """On in the first steps, and again from a restore up to somewhat past the fault that led to it."""

    def __init__(self, watched: Watched, *, always: bool) -> None:
        self._watched = watched
        self._always = always
        self._steps_left: int | None = None
        self._fault_at = -1

    def is_on_at(self, index: int) -> bool:
        """Once for each run of a step that is no replay."""
        if self._steps_left is None:
            trained = (each for each in self._watched.parameters.values() if each.requires_grad)
            cost = sum(local(each).numel() + _ELEMENTS_PER_TENSOR for each in trained)
            self._steps_left = max(_FEWEST_STEPS, _ELEMENTS // max(cost, 1))
        self._steps_left -= index > self._fault_at
        return self._always or self._steps_left >= 0

    def note_fault(self, index: int) -> None:
        self._fault_at, self._steps_left = max(self._fault_at, index), None
