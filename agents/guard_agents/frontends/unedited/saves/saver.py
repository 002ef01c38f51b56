"""Carries out the script's calls of `torch.save` and safetensors, whose writes raise no audit event."""

import functools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from guard.text.messages import NO_ACTION, compose
from guard_agents.checkpoints.disk_budget import is_out_of_room
from guard_agents.frontends.saving import bytes_described, least_size_of
from guard_agents.frontends.unedited.hooks import wrap
from guard_agents.frontends.unedited.saves import atomic, file_events
from guard_agents.frontends.unedited.saves.finiteness import first_bad
from guard_agents.frontends.unedited.saves.observer import SaveObserver
from guard_agents.frontends.unedited.saves.shelf import Shelf
from guard_agents.frontends.unedited.saves.stand_ins import STAND_INS
from guard_agents.frontends.unedited.saves.stash import Stash
from guard_agents.model.watched import Watched
from guard_agents.restore.outline import Outline


class Saver:
    """A save to a path is atomic, and weights that are not finite replace no earlier file."""

    def __init__(
        self,
        observer: SaveObserver,
        shelf: Shelf,
        stash: Stash,
        watched: Watched,
        warn: Callable[[str], None],
        *,
        only_observes: bool,
    ) -> None:
        self._observer = observer
        self._shelf = shelf
        self._stash = stash
        self._watched = watched
        self._model = Outline(watched)
        self._warn = warn
        self._only_observes = only_observes

    def before(self, event: file_events.FileEvent) -> None:
        self._observer.before(event)

    def save_with_torch(self, value: Any, target: Any, write: Callable[[Any], None]) -> None:
        holds_state = is_a_weight = False
        bad = None
        with suppress(Exception):  # what we cannot look into is saved all the same
            is_a_weight = self._model.has_weight_like(value)
            holds_state = self._model.is_held_by(value)
            bad = first_bad(value, self._watched) if holds_state else None
        path = file_events.local_path(target, follow=True)
        if path is None:
            write(target)
            # A lone tensor is one of many in its file, as in a shard.
            path = None if isinstance(value, torch.Tensor) else self._observer.file_behind(target)
            if path is not None and bad is not None and self._shelf.has_version_of(path):
                self._observer.note_bad(path)
                self._observer.note_state(path)
        elif bad is not None and path.exists() and self._may_replace(path):
            self._observer.note_bad(path)
            self._save_beside(path, write, bad)
            return
        else:
            self._write(path, target, write, partial(least_size_of, value), holds_state=holds_state)
        if bad is not None and path is not None:
            text = _describe_bad_save(path, bad)
            self._warn(compose(text, action=NO_ACTION, advice="do not resume from that file"))
        elif holds_state and path is not None:
            self._observer.note_state(path)
        if holds_state or is_a_weight:
            self._observer.note_saving()

    def save_with_safetensors(self, tensors: Any, target: Any, write: Callable[[Any], None]) -> None:
        path = file_events.local_path(target, follow=True)
        if path is None or self._observer.is_closed:
            write(target)
            return
        size = partial(sum, [bytes_described(description) for description in tensors.values()])
        self._write(path, target, write, size, holds_state=False)
        if self._model.has_names_like(tensors):
            self._observer.note_saving()

    def _may_replace(self, path: Path) -> bool:
        return not self._only_observes and atomic.is_replaceable(path)

    def _write(
        self, path: Path, target: Any, write: atomic.Write, size: Callable[[], int], *, holds_state: bool
    ) -> None:
        with file_events.unobserved():
            STAND_INS.before_write(path)
        if not self._may_replace(path):
            file_events.announce(path)
            write(target)
            return
        with file_events.unobserved():
            drafts_home = partial(self._stash.folder_for_drafts, path.parent)
            before_replacing = partial(self._observer.before_replacing, path, holds_state=holds_state)
            atomic.write_atomically(path, write, size, drafts_home, before_replacing)

    def _save_beside(self, path: Path, write: Callable[[Any], None], tensor: str) -> None:
        text = compose(
            _describe_bad_save(path, tensor),
            action=f"the earlier file is kept as {path.name}",
            advice="resume from the earlier file, and look for where that value comes from",
        )
        with file_events.unobserved():
            rejected = self._shelf.rejected_name(path)
            try:
                write(rejected)
            except Exception as error:
                is_full = is_out_of_room(error, rejected)
                rejected.unlink(missing_ok=True)
                if not is_full:
                    raise
                self._warn(compose(text, action="the disk has no room for the new one too"))
                return
            STAND_INS.add(path, rejected, is_released=True)
        self._warn(compose(text, action=f"the new one went to {rejected.name}"))


def _describe_bad_save(path: Path, tensor: str) -> str:
    return compose(f"the script saved a checkpoint with NaN or inf to {path}", where=f"in its entry {tensor}")


@functools.cache
def watch_safetensors() -> None:
    """Scripts have imported `save_file` and `load_file` by now, but each call looks these names up."""
    wrap(safetensors.torch, "serialize_file", _serialize_file)
    wrap(safetensors.torch, "safe_open", _safe_open)


def _serialize_file(original: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
    def write(target: Any) -> None:
        original(tensors, target, *args, **kwargs)

    saver = file_events.current_listener()
    if isinstance(saver, Saver):
        saver.save_with_safetensors(tensors, filename, write)
    else:
        write(filename)


def _safe_open(original: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
    file_events.announce_read(filename)
    return original(filename, *args, **kwargs)
