"""This process's hold on a run: its name, its coordinator and its storage."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from guard.endings import Halted, Preempted, RestartRequested
from guard.records import Outcome
from guard.runs.run_folder import RunFolder
from guard_agents.control.client import CoordinatorClient
from guard_agents.diagnosis.repro_files import ReproFiles
from guard_agents.engine.run_summary import RunSummary
from guard_agents.restore.storage_tier import StorageTier
from guard_agents.step.progress import Progress
from guard_agents.trackers.publisher import TrackerPublisher

_OUTCOMES = {
    Halted: Outcome.HALTED,
    RestartRequested: Outcome.RESTARTING,
    Preempted: Outcome.PREEMPTED,
    GeneratorExit: Outcome.STOPPED,
}
_latest: "weakref.WeakValueDictionary[str, Claim]" = weakref.WeakValueDictionary()


class Claim:
    """Taken for each stretch of training, and released however it ends. It keeps no model alive."""

    def __init__(
        self,
        folder: RunFolder,
        coordinator: CoordinatorClient,
        storage: StorageTier,
        repro_files: ReproFiles,
        progress: Progress,
        trackers: TrackerPublisher,
        summary: RunSummary,
    ) -> None:
        self.name, self._url = folder.name, folder.url
        self._coordinator = coordinator
        self._storage = storage
        self._repro_files = repro_files
        self._progress = progress
        self._trackers = trackers
        self.summary = summary
        self._pid = os.getpid()
        self._is_held = self._is_training = False

    def take(self) -> None:
        if self._is_held:
            return
        if (earlier := _latest.get(self._url)) is not None:
            earlier.yield_to_successor()
        self._progress.overrides = self._coordinator.open()
        try:
            self._storage.open()
        except BaseException:
            self._coordinator.close(Outcome.FAILED)
            raise
        self._is_held, _latest[self._url] = True, self
        self.summary.begin(self._coordinator.incidents)

    def release(self, outcome: Outcome) -> None:
        if self._pid != os.getpid() or not self._is_held:  # a forked loader worker has a copy
            return
        self._is_held = self._is_training = False
        try:
            self._storage.close()
            if not self._storage.is_stalled:
                self._repro_files.wait()
        finally:
            self._coordinator.close(outcome)
            self._trackers.flush()
            checkpoints = self._storage.known_usable(self._progress.overrides)
            self.summary.end(outcome, self._coordinator.incidents, self._coordinator.unprinted, checkpoints)

    @contextmanager
    def training(self, was_stopped: Callable[[], bool]) -> Iterator[None]:
        """Holds the run, and tells the coordinator how it ended."""
        outcome = Outcome.FAILED
        self.take()
        self._is_training = True
        self.summary.begin(self._coordinator.incidents)
        try:
            self._trackers.start(self._progress.index, self._coordinator.incidents, self._progress.overrides)
            yield
            self._coordinator.raise_if_lost()  # its last save may be the first write to find out
            outcome = Outcome.STOPPED if was_stopped() else Outcome.FINISHED
        except (Halted, RestartRequested, Preempted, GeneratorExit) as end:
            outcome = _OUTCOMES[type(end)]
            raise
        finally:
            self.release(outcome)

    def yield_to_successor(self) -> None:
        """As when a notebook's cell is run again."""
        if not self._is_training:
            self.release(Outcome.STOPPED)

    def abandon(self, outcome: Outcome = Outcome.STOPPED) -> None:
        """Let go of a run that the user no longer holds."""
        if threading.current_thread() is threading.main_thread():
            self.release(outcome)
        elif self._is_held:  # the garbage collector may run on a thread that releasing waits for
            threading.Thread(target=self.release, args=(outcome,), name="guard-close").start()
