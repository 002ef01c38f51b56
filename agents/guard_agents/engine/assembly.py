"""One worker's guard: its parts, and their life from claiming the run to letting it go."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

from guard.assignment import Assignment
from guard.config import ConfigSource, load_config
from guard.records import Outcome
from guard.run_folder import RunFolder, new_run_name
from guard_agents.audits.auditor import Auditor
from guard_agents.comm.collectives import Collectives
from guard_agents.comm.devices import join_process_group
from guard_agents.control.client import CoordinatorClient
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.engine.between_steps import Upkeep
from guard_agents.engine.faults import Recovery
from guard_agents.model.watched import Watched
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.restore.run_state import RunState, Stage
from guard_agents.step.runner import Stepper

_unnamed_runs: dict[str, int] = {}
_latest_agents: "weakref.WeakValueDictionary[str, Agent]" = weakref.WeakValueDictionary()


class Agent:
    def __init__(
        self,
        objects: Sequence[Any],
        name: str | None,
        dir: str | os.PathLike[str] | None,
        config: ConfigSource,
    ) -> None:
        assignment = Assignment.from_environment()
        self.config = load_config(config, assignment.config if assignment else None)
        watched = Watched(objects)
        join_process_group()
        self.ranks = Collectives(watched.device, assignment.host if assignment else None)
        self.folder = _run_folder(name, dir, assignment, self.ranks)
        self.heartbeat = Heartbeat(self.ranks, self.config.hang_timeout)
        self.stepper = Stepper(watched, self.config, self.ranks, self.heartbeat)
        self.state = RunState(self.stepper)
        self.coordinator = CoordinatorClient(self.folder, self.config, assignment, self.ranks, self.heartbeat)
        self.points = RestorePoints(self.state, self.stepper, self.config, self.coordinator)
        self.auditor = Auditor(self.stepper, self.config, self.coordinator)
        self.recovery = Recovery(self.stepper, self.state, self.points, self.coordinator, self.heartbeat)
        self.upkeep = Upkeep(
            self.config, self.stepper, self.state, self.points, self.auditor, self.recovery, self.coordinator
        )
        self.is_open = self.is_training = False
        if (earlier := _latest_agents.get(self.folder.url)) and not earlier.is_training:
            earlier.close(Outcome.STOPPED)  # a notebook's cell was run again
        self.open()
        _latest_agents[self.folder.url] = self
        try:
            self._resumed = self.points.resume()
        except BaseException:
            self.close(Outcome.FAILED)
            raise

    def open(self) -> None:
        if self.is_open:
            return
        self.state.overrides = self.coordinator.open()
        try:
            self.points.durable.open()
        except BaseException:
            self.coordinator.close(Outcome.FAILED)
            raise
        self.is_open = True

    @property
    def resumed_stage(self) -> Stage | None:
        """Of the checkpoint that this run was resumed from, until it trains on."""
        return Stage(**self._resumed["run"]["stage"]) if self._resumed else None

    def finish_resuming(self, *, for_good: bool) -> None:
        """Restore once more: what the script did since `watch` is already part of the saved state."""
        tree = self._resumed
        if tree is None:
            return
        self.state.restore(tree)
        if for_good:
            self._resumed = None
            self.state.prove(tree)
            self.upkeep.resumed(tree["run"]["world_size"])

    def close(self, outcome: Outcome) -> None:
        if not self.is_open:
            return
        self.is_open = self.is_training = False
        try:
            self.points.durable.close()
        finally:
            self.coordinator.close(outcome)


def _run_folder(
    name: str | None, dir: str | os.PathLike[str] | None, assignment: Assignment | None, ranks: Collectives
) -> RunFolder:
    if assignment is None:
        return RunFolder(dir, ranks.gather(new_run_name())[0] if name is None else name)
    name = assignment.name or name
    if name is None:  # each such run is new, yet a restarted worker must come upon the same names
        key = f"{assignment.job}/{assignment.attempt}"
        count = _unnamed_runs[key] = _unnamed_runs.get(key, 0) + 1
        name = assignment.default_name + (f"-{count}" if count > 1 else "")
    return RunFolder(assignment.dir or dir, name)
