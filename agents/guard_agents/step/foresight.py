"""Lets the first of several optimizers be vetoed for a later one's gradients, before anything has landed."""

import math
import weakref
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch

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


class Foresight:
    """Learns from each step which gradients are already final at its first update."""

    def __init__(self) -> None:
        self._between: dict[int, _Between] = {}
        self._misleading: set[int] = set()
        self._glimpses: dict[int, _Glimpse] = {}
        self._expected_to_fail: set[int] = set()

    def begin_step(self) -> None:
        self._glimpses = {}
        self._expected_to_fail.clear()

    def is_worth_reading(self, place: int) -> bool:
        return place not in self._misleading and self._between.get(place) in _TELLING

    def has_final_size(self, place: int) -> bool:
        return self._between.get(place) is _Between.NOTHING

    def limit_for(self, place: int, limit: float) -> float:
        """Return the norm above which these gradients, as they are at the first update, will be refused."""
        return limit if self.has_final_size(place) else math.inf

    def glimpse(self, place: int, parameters: Sequence[torch.Tensor]) -> None:
        """Call this at the first update, with the parameters that each other optimizer has gradients for."""
        gradient = parameters[0].grad if parameters else None
        if gradient is not None:
            self._glimpses[place] = _Glimpse(weakref.ref(gradient), versions([gradient]))

    def expect_to_fail(self, place: int) -> None:
        """Note that the first update was vetoed for this optimizer's gradients."""
        self._expected_to_fail.add(place)

    def note_sound(self, place: int) -> None:
        """Note that they have passed at their own update."""
        if place in self._expected_to_fail:
            self._misleading.add(place)  # the script mends them itself, so the step passes when it is retried

    def learn(self, place: int, parameters: Sequence[torch.Tensor]) -> None:
        """Call this at their own update."""
        gradient = parameters[0].grad if parameters else None
        glimpse = self._glimpses.pop(place, None)
        if glimpse is None or gradient is None or glimpse.gradient() is not gradient:
            self._between[place] = _Between.REPLACES
        else:
            is_untouched = glimpse.version == versions([gradient])
            self._between[place] = _Between.NOTHING if is_untouched else _Between.RESCALES


_TELLING = (_Between.NOTHING, _Between.RESCALES)
