"""A failed step as `guard repro` finds it: in its own files, and in the run's checkpoints. It only reads."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from guard.errors import CheckpointError, GuardError, UsageError
from guard.records import CheckpointReport, Overrides
from guard.runs.assignment import Assignment
from guard.runs.reproductions import file_name
from guard.runs.run_folder import RECORD_FILE, RunFolder
from guard.text.display import printable
from guard_agents.checkpoints.catalog import Catalog
from guard_agents.checkpoints.reader import CheckpointReader
from guard_agents.checkpoints.stage_ends import stage_end_at
from guard_agents.checkpoints.storage import Folder
from guard_agents.comm.collectives import Collectives
from guard_agents.diagnosis import repro_format
from guard_agents.diagnosis.repro import HISTORY
from guard_agents.diagnosis.repro_format import Header, unpack
from guard_agents.model.state_tree import Tree

log = logging.getLogger("guard")

CAME_BACK, PASSED, UNUSABLE = 0, 1, 2
_LEAVE_THE_STEP_ALONE = {
    "mode": "repair",
    "metrics": None,  # the live run may have the port
    "trackers": False,
    "check_replicas": False,
    "hang_timeout": 1e9,  # someone may sit in the debugger
}


class SavedStep:
    """One rank's view of the reproduction that its launcher asks for."""

    def __init__(self, assignment: Assignment, script_name: str | None) -> None:
        assert assignment.repro is not None
        self._assignment = assignment
        self._order = assignment.repro
        self.wants_debugger, self.run_name = self._order.pdb, self._order.name
        self._folder = RunFolder(self._order.dir, self._order.name)
        with self.ending_on_error():
            if (content := repro_format.read(self._folder, file_name(self._order.stem))) is None:
                raise UsageError(f"{self._folder.url}/{file_name(self._order.stem)} has just been deleted")
            self._content, self.header = content, content["header"]
            self._refuse_other_run(script_name)
        self.config: dict[str, Any] = {**self.header.config, **_LEAVE_THE_STEP_ALONE}
        self.step: dict[str, Any] = {}
        self.has_own_files = False
        """Else this rank stands in for the one at fault."""
        self.weights_from = "the script's own"
        self.lacks_optimizer_state = True
        self.reads_its_batch = False
        """The data is read on to the step, and not just for an example of a batch."""
        self.trains_up_from: Tree | None = None

    header: Header

    @property
    def data(self) -> dict[str, Any] | None:
        """The packed batch."""
        return self._content["data"]  # type: ignore[no-any-return]

    def restore_point(self, like: Tree, ranks: Collectives) -> Tree:
        """The state to resume from: that of the step, or of an earlier checkpoint that leads to it."""
        header, stem = self.header, self._order.stem
        is_same_size = ranks.size == header.world_size
        rank = ranks.rank if is_same_size and ranks.rank != (header.incident.rank or 0) else None
        own = self._content if rank is None else repro_format.read(self._folder, file_name(stem, rank))
        self._content, self.has_own_files = own or self._content, is_same_size and own is not None
        self.step = unpack(self._content["step"], {"state": like})
        state = self.step.get("state") or {"run": {"index": header.incident.step}}
        name = file_name(stem, rank if header.is_sharded else None, weights=True)
        weights = repro_format.read(self._folder, name) if is_same_size or not header.is_sharded else None
        tree = like
        if not ranks.any(weights is None) and weights is not None:
            tree, self.weights_from = _overlaid(like, unpack(weights["weights"], like)), "saved with the step"
            self.lacks_optimizer_state = False
        elif found := self._checkpoint(like, ranks):
            (report, tree), self.lacks_optimizer_state = found, False
            self.weights_from = f"those of the checkpoint of step {report.step}"
            stage, has_history = state["run"].get("stage"), report.step < header.incident.step
            is_same_stage = stage is None or stage["number"] == tree["run"].get("stage", stage)["number"]
            if has_history and is_same_stage and tree["run"]["world_size"] == ranks.size:
                self.weights_from = f"trained up from the checkpoint of step {report.step}"
                self.reads_its_batch = True
                tree = _resumable(tree, ranks)
                if not self.step.get("can_rewind", True):
                    return tree
                # It may be of an epoch's end, at which the script's own hooks would evaluate and save.
                self.trains_up_from = tree
                return _at_start_of_epoch(tree)
        tree = _resumable(_overlaid(tree, state), ranks)
        self.reads_its_batch = ranks.any(self.data is None) and "data" in state["run"]
        # Any batch will do as an example of the types, and the data may have been cleaned since.
        return tree if self.reads_its_batch else _at_start_of_epoch(tree)

    def stage_end(self, stage: int, step: int, like: Tree, ranks: Collectives) -> Tree | None:
        """Return the state in which an earlier call of `train` ended, if the run still has it."""
        report = stage_end_at(self._checkpoints(ranks), stage, step)
        found = self._first_readable([report] if report else [], like, ranks)
        return None if found is None else _resumable(found[1], ranks)

    def _checkpoint(self, like: Tree, ranks: Collectives) -> tuple[CheckpointReport, Tree] | None:
        """Return the newest that can be read from before the step, or else the oldest after it."""
        nearness = _nearness(self.header.incident.step, self.header.overrides)
        return self._first_readable(sorted(self._checkpoints(ranks), key=nearness), like, ranks)

    def _checkpoints(self, ranks: Collectives) -> list[CheckpointReport]:
        folder = Folder.at(self._folder.checkpoints_url)
        return ranks.share(CheckpointReport, Catalog(folder).scan().reports if ranks.rank == 0 else [])

    def _first_readable(
        self, reports: list[CheckpointReport], like: Tree, ranks: Collectives
    ) -> tuple[CheckpointReport, Tree] | None:
        folder = Folder.at(self._folder.checkpoints_url)
        for report in reports:
            tree = None
            try:
                tree = CheckpointReader(folder / report.name).tree(like, ranks.rank, ranks.size)
            except CheckpointError as error:  # a live run may have deleted it
                log.warning("passing over the checkpoint %s: %s", report.name, error)
            if not ranks.any(tree is None) and tree is not None:
                return report, tree
        return None

    def _refuse_other_run(self, name: str | None) -> None:
        if name in (None, self.run_name, self.header.script_name):
            return
        if name is not None and RunFolder(self._order.dir, name).read_file(RECORD_FILE) is not None:
            raise UsageError(
                f"this command begins with the run {name!r}: give one that begins with {self.run_name!r}"
            )

    def ending_on_error(self) -> AbstractContextManager[None]:
        return ending_on_error(self._assignment)

    def leave(self, code: int) -> NoReturn:
        _leave(self._assignment, code)


@contextmanager
def ending_on_error(assignment: Assignment) -> Iterator[None]:
    """End the process at an error, which a script or its launcher could catch and go on to train for real."""
    try:
        yield
    except GuardError as error:
        sys.stderr.write(f"error: {printable(str(error))}\n")
        _leave(assignment, UNUSABLE)


def _leave(assignment: Assignment, code: int) -> NoReturn:
    """End at once, since a `finally` or an `atexit` of the script's could save over the run's own files."""
    assert assignment.repro is not None
    for file in (assignment.repro.exit_file, f"{assignment.scratch}/repro"):
        with suppress(OSError):  # the launcher may be on another node
            Path(file).write_text(str(code))
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(0)  # torchrun would bury the diagnosis under a report of any other code


def _nearness(step: int, overrides: Overrides) -> Callable[[CheckpointReport], Any]:
    def key(report: CheckpointReport) -> Any:
        is_of_another_branch = overrides.abandons(report.step, report.revision)
        came_later = report.revision > overrides.revision and report.step != step
        return is_of_another_branch, report.step > step, came_later, abs(report.step - step)

    return key


def _overlaid(tree: Tree, saved: Tree) -> Tree:
    """What was saved of each model and optimizer, and of each other part, over the rest of it."""
    merged = {**tree, **saved}
    for part in saved.keys() & {"run", "objects"}:
        merged[part] = {**tree[part], **saved[part]}
    for part in saved.keys() & {"models", "optimizers"}:
        merged[part] = {name: {**tree[part].get(name, {}), **state} for name, state in saved[part].items()}
    return merged


def _at_start_of_epoch(tree: Tree) -> Tree:
    if not (position := tree["run"].get("data")):
        return tree
    start = {**position, "offset": 0, "closed": False, "own": None, "loader": None, "delivered": None}
    return {**tree, "run": {**tree["run"], "data": start}}


def _resumable(tree: Tree, ranks: Collectives) -> Tree:
    run = {name: entry for name, entry in tree["run"].items() if name not in (*HISTORY, "probe")}
    return {**tree, "run": {**run, "world_size": ranks.size}}
