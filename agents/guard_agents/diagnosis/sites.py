"""Reads from the call stack in which module, and on which of the user's lines, an operation runs."""

import functools
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

import guard_agents
from guard.records import Phase
from guard_agents.model.watched import Watched
from guard_agents.torch_internals.dispatch import BACKWARD_ENTRY

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(guard_agents.__file__).parent), "<frozen")
_LOSS_WORDS = ("loss", "criterion", "cross_entropy", "kl_div")


class Site(NamedTuple):
    phase: Phase | None
    """None outside the watched modules and optimizers."""
    key: str | None
    source: str | None


def is_the_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_NOT_THE_USERS)


class Sites:
    def __init__(self, watched: Watched) -> None:
        self._key_of = {id(module): key for key, module in watched.modules.items()}
        self._optimizers = set(map(id, watched.optimizers.values()))

    def of_stack(self, innermost: FrameType, outermost: FrameType | None) -> Site:
        return self._read(_frames_between(innermost, outermost))

    def of_error(self, error: BaseException) -> Site:
        return self._read(reversed(list(traceback.walk_tb(error.__traceback__))))

    def _read(self, frames: Iterable[tuple[FrameType, int]]) -> Site:
        key = source = None
        in_update = is_loss = False
        for frame, line in frames:
            code = frame.f_code
            owner = id(frame.f_locals.get("self")) if code.co_varnames[:1] == ("self",) else 0
            in_update |= source is None and owner in self._optimizers  # and not in the user's closure
            if source is None and is_the_users(frame):
                source = f"{_file_name(code.co_filename)}:{line}"
            if key is None:
                is_loss |= _names_a_loss(code.co_qualname)
                # A module's `training_step` is the step itself, and no part of the model.
                key = None if code.co_name.endswith("step") else self._key_of.get(owner)
            if source and (key or in_update):
                break
        if in_update:
            return Site(Phase.OPTIMIZER, None, source)
        if key is None:
            return Site(None, None, source)
        return Site(Phase.LOSS if is_loss else Phase.FORWARD, key, source)


def _frames_between(innermost: FrameType, outermost: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    for frame, line in traceback.walk_stack(innermost):
        # What called `backward` is not where a derivative, or a recomputed forward pass, runs.
        if frame is outermost or frame.f_code.co_name == BACKWARD_ENTRY:
            return
        yield frame, line


@functools.lru_cache(maxsize=4096)
def _names_a_loss(function: str) -> bool:
    name = function.rpartition("<locals>.")[2].lower()
    return any(word in name for word in _LOSS_WORDS)


@functools.lru_cache(maxsize=4096)
def _file_name(path: str) -> str:
    return Path(path).name
