"""The trainer's own checkpoints: each is validated, and its retention never takes the last healthy one."""

import logging
import posixpath
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import fsspec

from guard.records import Kind
from guard.records.base import new_id
from guard.system.deadline import call_with_timeout
from guard.text.messages import compose
from guard_agents.checkpoints.disk_budget import DISK, OwnFile, Worth
from guard_agents.checkpoints.retention import needed
from guard_agents.comm.collectives import Collectives
from guard_agents.restore.writers import ROLLED_BACK, CheckpointWriter

log = logging.getLogger("guard")

_WRITER = CheckpointWriter()
_TIDY_SECONDS = 60.0


class RunView(Protocol):
    @property
    def index(self) -> int: ...

    @property
    def settled_before(self) -> int: ...

    def warn(self, kind: Kind, text: str, *, topic: str | None = None) -> None: ...


class TrainerCheckpoints:
    """A trainer's own checkpoints. All ranks make the same calls, and rank 0 touches the files."""

    def __init__(self, run: RunView, ranks: Collectives, on_save: Callable[[], None] = lambda: None) -> None:
        self._on_save = on_save
        self._run = run
        self._ranks = ranks
        self._leads = ranks.rank == 0
        self._steps: dict[str, int] = {}
        """Of each checkpoint that is in place."""
        self._settled_before = 0
        self._damaged: set[str] = set()
        self.held: set[str] = set()
        """The trainer has let go of these, and they are still needed."""
        self.delete: Callable[[str], object] = _delete
        if self._leads:
            DISK.add(self)

    def own_files(self) -> list[OwnFile]:
        """Return those that the trainer would have deleted. Removing one leaves the ranks' lists alike."""
        held = set(self.held)
        sound = self._sound()
        files = []
        for path in sorted(held, key=lambda path: self._steps.get(path, -1), reverse=True):
            worth = Worth.WAY_BACK if path in sound else Worth.SURPLUS
            description = f"checkpoints that it had kept in {Path(path).parent} beyond the trainer's limit"
            if path in sound[-1:] and held.issuperset(sound):
                worth = Worth.LAST
                description = f"{path}, the trainer's last sound checkpoint"
            files.append(OwnFile(Path(path), worth, description, partial(self.delete, path)))
        return files

    def add(self, path: str, *, validate: bool = True) -> None:
        """A checkpoint of the present state."""
        self._steps[path] = self._run.index
        self._settled_before = max(self._settled_before, self._run.settled_before)
        self.held.discard(path)
        self._damaged.discard(path)
        if validate and not self.validate(path):
            self._damaged.add(path)
        self._on_save()

    def validate(self, path: str) -> bool:
        problem = self._ranks.gather(_WRITER.validate(path) if self._leads else None)[0]
        if problem is not None:
            text = compose(
                f"the trainer's checkpoint {path} is not healthy: {problem}",
                advice="do not resume from it. `guard check` on it gives the details",
            )
            self._run.warn(Kind.CHECKPOINT_DAMAGED, text, topic=path)
        return problem is None

    def release(self, *paths: str) -> None:
        """The trainer's retention would delete these now."""
        self.held.update(paths)
        proven = self._proven()
        self._delete_all_but(set(needed(proven, self._sound()[len(proven) :])))

    def close(self) -> None:
        """Training has ended well, so the trainer's retention has its way, unless it kept nothing sound."""
        kept = [path for path in self._sound() if path not in self.held]
        self._delete_all_but(set() if kept else set(self._sound()[-1:]))

    def newest(self) -> str | None:
        return next(reversed(self._sound()), None)

    def listed(self, list_paths: Callable[[], list[str]]) -> list[str]:
        """As rank 0 sees them."""
        return list(self._ranks.gather(list_paths() if self._leads else None)[0])

    def exists(self, path: str) -> bool:
        return bool(self._ranks.gather(self._leads and _may_exist(path))[0])

    def set_aside_after(self, step: int) -> None:
        """Move away what a rollback abandoned, lest it be resumed from as the newest.

        A rollback may go further back than it has to, so a proven checkpoint stays if no older one is left.
        """
        has_older = any(self._steps[path] <= step for path in self._sound())
        spared = [] if has_older else self._proven()[-1:]
        for path in {path for path, saved_at in self._steps.items() if saved_at > step}.difference(spared):
            is_surplus = path in self.held and (has_older or bool(spared))
            if self._leads:
                self._attempt(self.delete if is_surplus else _set_aside, path)
            self._forget(path)
        self._settled_before = self._steps[spared[0]] if spared else min(step, self._settled_before)

    def _sound(self) -> list[str]:
        """Oldest first."""
        steps = dict(self._steps)  # the disk's budget asks from another thread
        return sorted(steps.keys() - self._damaged, key=lambda path: (steps[path], path))

    def _proven(self) -> list[str]:
        """Those that training has stayed well after."""
        return [path for path in self._sound() if self._steps[path] <= self._settled_before]

    def _delete_all_but(self, kept: set[str]) -> None:
        if not self._sound():  # those of an earlier start are all that there is
            return
        for path in self.held - kept:
            if self._leads:
                self._attempt(self.delete, path)
            self._forget(path)

    def _forget(self, path: str) -> None:
        self._steps.pop(path, None)
        self._damaged.discard(path)
        self.held.discard(path)

    def _attempt(self, action: Callable[[str], object], path: str) -> None:
        try:
            call_with_timeout(lambda: _exists(path) and action(path), _TIDY_SECONDS, "moving or deleting it")
        except OSError as error:
            log.warning("could not tidy up the checkpoint %s: %s", path, error)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": dict(self._steps), "damaged": sorted(self._damaged), "held": sorted(self.held)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Files do not go back with a rollback, so only a new process takes the saved list."""
        if not self._steps:
            self._steps = {path: step for path, step in state["steps"].items() if self.exists(path)}
            self._damaged = self._steps.keys() & state["damaged"]
            self.held = self._steps.keys() & state["held"]


def _exists(path: str) -> bool:
    files, place = fsspec.core.url_to_fs(path)
    return bool(files.exists(place))


def _may_exist(path: str) -> bool:
    try:
        return call_with_timeout(partial(_exists, path), _TIDY_SECONDS, "looking for it")
    except OSError:
        return True


def _delete(path: str) -> None:
    files, place = fsspec.core.url_to_fs(path)
    files.rm(place, recursive=True)


def _set_aside(path: str) -> None:
    folder, name = posixpath.split(path)
    target = posixpath.join(folder, ROLLED_BACK, name)
    while _exists(target):
        target = f"{posixpath.join(folder, ROLLED_BACK, name)}.{new_id()[:8]}"
    _WRITER.set_aside(path, target)
