"""The trainer's own checkpoints: each is validated, and its retention never takes the last healthy one."""

import logging
import posixpath
from collections.abc import Callable
from typing import Any

import fsspec

from guard.errors import GuardError
from guard.records import Kind
from guard_agents.engine.assembly import Agent
from guard_agents.loading.inspection import inspect_checkpoint

log = logging.getLogger("guard")


class Shelf:
    """All ranks make the same calls, and rank 0 touches the files."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._leads = agent.ranks.rank == 0
        self._steps: dict[str, int] = {}
        """Of each checkpoint that is in place."""
        self._settled_before = 0
        self._damaged: set[str] = set()
        self.held: set[str] = set()
        """The trainer has let go of these, and they are still needed."""
        self.delete: Callable[[str], object] = _delete

    def add(self, path: str, *, validate: bool = True) -> None:
        """A checkpoint of the present state."""
        self._steps[path] = self._agent.state.index
        self._settled_before = max(self._settled_before, self._agent.stepper.trends.monitor.settled_before)
        self.held.discard(path)
        self._damaged.discard(path)
        if validate and not self.validate(path):
            self._damaged.add(path)

    def validate(self, path: str) -> bool:
        agent = self._agent
        problem = agent.ranks.gather(_problem_of(path) if self._leads else None)[0]
        if problem is not None:
            text = f"the trainer's checkpoint {path} is not healthy: {problem}"
            agent.coordinator.warn(Kind.CHECKPOINT_DAMAGED, agent.state.index, text, topic=path)
        return problem is None

    def release(self, *paths: str) -> None:
        """The trainer's retention would delete these now."""
        self.held.update(paths)
        proven = self._proven()
        next_in_line = self._sound()[len(proven) :][:1]
        self._delete_all_but({*proven[-1:], *next_in_line})

    def close(self) -> None:
        """Training has ended well, so the trainer's retention has its way, unless it kept nothing sound."""
        kept = [path for path in self._sound() if path not in self.held]
        self._delete_all_but(set() if kept else set(self._sound()[-1:]))

    def newest(self) -> str | None:
        return next(reversed(self._sound()), None)

    def listed(self, list_paths: Callable[[], list[str]]) -> list[str]:
        """As rank 0 sees them."""
        return list(self._agent.ranks.gather(list_paths() if self._leads else None)[0])

    def exists(self, path: str) -> bool:
        return bool(self._agent.ranks.gather(self._leads and _exists(path))[0])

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
        return sorted(self._steps.keys() - self._damaged, key=lambda path: (self._steps[path], path))

    def _proven(self) -> list[str]:
        """Those that training has stayed well after."""
        return [path for path in self._sound() if self._steps[path] <= self._settled_before]

    def _delete_all_but(self, needed: set[str]) -> None:
        if not self._sound():  # those of an earlier start are all that there is
            return
        for path in self.held - needed:
            if self._leads:
                self._attempt(self.delete, path)
            self._forget(path)

    def _forget(self, path: str) -> None:
        self._steps.pop(path, None)
        self._damaged.discard(path)
        self.held.discard(path)

    def _attempt(self, action: Callable[[str], object], path: str) -> None:
        try:
            if _exists(path):
                action(path)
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


def _problem_of(path: str) -> str | None:
    try:
        errors = inspect_checkpoint(path).errors
    except GuardError as error:
        return str(error)
    return " ".join(filter(None, (errors[0].tensor, errors[0].message))) if errors else None


def _exists(path: str) -> bool:
    files, place = fsspec.core.url_to_fs(path)
    return bool(files.exists(place))


def _delete(path: str) -> None:
    files, place = fsspec.core.url_to_fs(path)
    files.rm(place, recursive=True)


def _set_aside(path: str) -> None:
    files, place = fsspec.core.url_to_fs(path)
    folder, name = posixpath.split(place)
    target = posixpath.join(folder, "rolled-back", name)
    if files.exists(target):
        files.rm(target, recursive=True)
    files.makedirs(posixpath.dirname(target), exist_ok=True)
    files.mv(place, target, recursive=True)
