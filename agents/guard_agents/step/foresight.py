"""Lets the first of several optimizers be vetoed for a later one's gradients, before anything has landed."""

import math
import weakref
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch

from guard_agents.step.context import Gradients
from guard_agents.torch_internals.tensors import versions


class _Between(Enum):
    """What the script does to an optimizer's gradients between the step's first update and their own."""

    NOTHING = auto()
    RESCALES = auto()
    """In place, as clipping does. That cures a spike, and no NaN."""
    REPLACES = auto()
    """With another backward pass, as in a GAN."""


class _Glimpse(NamedTuple):
    gradient: weakref.ref[torch.Tensor]
    version: list[int]
    would_veto: bool


class Foresight:
    """Learns from each step which gradients are already final at its first update."""

    def __init__(self) -> None:
        self._between: dict[int, _Between] = {}
        self._misleading: set[int] = set()
        self._glimpses: dict[int, _Glimpse] = {}

    def begin_step(self) -> None:
        self._glimpses = {}

    def is_worth_reading(self, place: int) -> bool:
        return place not in self._misleading and self._between.get(place) in _TELLING

    def has_final_size(self, place: int) -> bool:
        return self._between.get(place) is _Between.NOTHING

    def glimpse(
        self, place: int, gradients: Sequence[torch.Tensor], read: Gradients | None, limit: float
    ) -> bool:
        """At the first update. Returns whether these gradients will be refused."""
        limit = limit if self.has_final_size(place) else math.inf
        would_veto = read is not None and not (math.isfinite(read.total) and read.total <= limit)
        if gradients:
            self._glimpses[place] = _Glimpse(weakref.ref(gradients[0]), versions(gradients[:1]), would_veto)
        return would_veto

    def learn(self, place: int, gradients: Sequence[torch.Tensor], is_sound: bool) -> None:
        """At their own update."""
        glimpse = self._glimpses.pop(place, None)
        if glimpse is None or not gradients or glimpse.gradient() is not gradients[0]:
            self._between[place] = _Between.REPLACES
        else:
            is_untouched = glimpse.version == versions(gradients[:1])
            self._between[place] = _Between.NOTHING if is_untouched else _Between.RESCALES
        if glimpse is not None and glimpse.would_veto and is_sound:
            self._misleading.add(place)  # the script mends them itself, so the step passes when it is retried


_TELLING = (_Between.NOTHING, _Between.RESCALES)
