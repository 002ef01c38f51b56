"""Opens pdb in the user's frame, at the operation that an earlier run of the step showed to be at fault."""

import pdb
import sys
import traceback
from collections import Counter
from itertools import dropwhile
from types import FrameType, TracebackType
from typing import Any

import torch

from guard_agents.diagnosis.origin import Origin
from guard_agents.diagnosis.probe import Call, Probe
from guard_agents.diagnosis.sites import is_the_users
from guard_agents.model.watched import Watched
from guard_agents.torch_internals import dispatch

Place = tuple[str | None, str | None, str, int]
"""An operation's line, module and kernel, and how many like it came before it in the step."""


class StoppingProbe(Probe):
    """Notes where each bad value is born, and stops just before the operation at `stop_at`."""

    def __init__(self, watched: Watched, batch: Any, stop_at: Place | None = None) -> None:
        self._stop_at = stop_at
        self._seen = Counter[tuple[str | None, str | None, str]]()
        self._now: Place | None = None
        self._forward_places: dict[int, Place] = {}
        self._births: dict[tuple[Any, ...], Place] = {}
        super().__init__(watched, batch)

    def place_of(self, origin: Origin) -> Place | None:
        """For a derivative, the forward operation. For a value that was there before, its first reader."""
        return self._births.get(_identity(origin))

    def _place(self, kernel: str, inputs: list[torch.Tensor]) -> Call:
        call = super()._place(kernel, inputs)
        kind = call.source, call.key, kernel
        place = (*kind, self._seen[kind])
        self._seen[kind] += 1
        node = None if call.is_by_hand else dispatch.running_node()
        self._now = place if node is None else self._forward_places.get(node.number, place)
        self._forward_places.setdefault(dispatch.newest_node_number(), self._now)
        if place == self._stop_at:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            _interact(next(filter(is_the_users, frames)))
        return call

    def _tag(self, tensor: torch.Tensor, origin: Origin) -> None:
        super()._tag(tensor, origin)
        self._note_birth(origin)

    def _note_arrival(self, tags: list[Origin], call: Call) -> None:
        super()._note_arrival(tags, call)
        for tag in tags:
            self._note_birth(tag)

    def _note_birth(self, origin: Origin) -> None:
        if self._now is not None:
            self._births.setdefault(_identity(origin), self._now)


def stop_where_raised(error: BaseException) -> None:
    """Its frames are over, and still hold their variables."""
    entries, shown = list(traceback.walk_tb(error.__traceback__)), None
    for frame, line in dropwhile(lambda entry: not is_the_users(entry[0]), reversed(entries)):
        shown = TracebackType(shown, frame, frame.f_lasti, line)
    pdb.post_mortem(shown or error.__traceback__)


def _identity(origin: Origin) -> tuple[Any, ...]:
    return origin.operation, origin.source, origin.key, origin.value, origin.detail


def _interact(frame: FrameType) -> None:
    debugger = pdb.Pdb()
    debugger.reset()
    debugger.interaction(frame, None)
