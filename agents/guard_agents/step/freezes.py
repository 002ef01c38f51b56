"""Notices when the script stops training a weight, or stops a module from gathering statistics.

After a rollback to before that moment they would keep their earlier values for good.
"""

from operator import attrgetter, or_

import torch
from torch import nn

from guard_agents.model.watched import Watched

_requires_grad = attrgetter("requires_grad")
_is_training = attrgetter("training")


class Freezes:
    """Only the first freeze of each counts, since some scripts switch parts off and on all the time."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._index: dict[str, torch.Tensor] | None = None
        self._with_buffers: list[nn.Module] = []
        self._last_step: list[bool] = []
        self._this_step: list[bool] = []
        self._seen_frozen: set[int] = set()

    def before_update(self) -> None:
        """A GAN freezes one network while it updates the other, so any update of a step counts."""
        watched = self._watched
        if self._index is not watched.parameters:
            self._index = watched.parameters
            self._with_buffers = [module for module, _ in watched.buffer_slots.values()]
            self._last_step = []
            self._this_step = []
            self._seen_frozen = set()
        learning = [*map(_requires_grad, self._index.values()), *map(_is_training, self._with_buffers)]
        self._this_step = list(map(or_, self._this_step, learning)) if self._this_step else learning

    def take(self) -> bool:
        """Tell whether the step that has just ended is the first in which something was frozen."""
        before = self._last_step
        now = self._this_step
        if not now:
            return False
        self._last_step = now
        self._this_step = []
        if now == before:
            return False
        frozen = {place for place, was_learning in enumerate(before) if was_learning and not now[place]}
        is_new = not frozen <= self._seen_frozen
        self._seen_frozen |= frozen
        return is_new
