"""Keeps run.json current, and history.sqlite where it is needed, without making the step wait."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from guard.config import GuardConfig
from guard.coordinator.history_file import HistoryFile, Report
from guard.coordinator.stored import HISTORY_FILE
from guard.records import Outcome, StepReport, Worker
from guard.runs.fence import RunLost
from guard.runs.run_folder import RECORD_FILE, RunFolder, RunRecord
from guard.wire.outbox import QUEUED_STEPS

log = logging.getLogger("guard")

FLUSH_SECONDS = 20.0
_ROUND_SECONDS = 2.0
_HISTORY_SECONDS = 60.0  # for steps alone; a checkpoint or an incident is saved in the next round
_UNWRITTEN_SHARE = 0.05
"""run.json is written whole, so skips and warnings wait for the next round until they are this much of it."""


class RecordWriter:
    """Rank 0's thread that writes the run's records, and tries again for as long as storage fails."""

    def __init__(
        self, folder: RunFolder, leader: Worker, config: GuardConfig, *, keeps_history: bool
    ) -> None:
        """`keeps_history` is False when the coordinator's journal in the folder is the run's history."""
        self._keeps_history = keeps_history
        self._folder = folder
        self._open_history = partial(HistoryFile, folder, leader, config)
        self._history: HistoryFile | None = None
        self._reports: deque[Report] = deque(maxlen=5 * QUEUED_STEPS)
        self._record: RunRecord | None = None
        self._written: RunRecord | None = None
        self._in_history: RunRecord | None = None
        self._history_has_news = False
        self._history_saved = time.monotonic()
        self._failing: set[str] = set()
        self._closing = False
        self._wake = threading.Event()
        self._tried = threading.Event()
        self._thread = threading.Thread(target=self._run, name="guard-record", daemon=True)

    def start(self, record: RunRecord) -> None:
        """Start the thread, and wait a while for run.json, by which commands find the run."""
        self._record = record
        self._thread.start()
        if not self._tried.wait(FLUSH_SECONDS):
            self._warn_of_stall()

    def write(self, record: RunRecord) -> None:
        self._record = record
        written = self._written
        is_routine = written is not None and written.overrides.revision == record.overrides.revision
        known = len(written.incidents) if written else 0
        if not is_routine or len(record.incidents) - known >= int(_UNWRITTEN_SHARE * known):
            self.wake()

    def add(self, report: Report) -> None:
        if self._keeps_history:
            self._reports.append(report)

    def wake(self) -> None:
        self._wake.set()

    def close(self, outcome: Outcome) -> None:
        self.add(outcome)
        self._closing = True
        self.wake()
        self._thread.join(FLUSH_SECONDS)
        if self._thread.is_alive():
            self._warn_of_stall()

    def _warn_of_stall(self) -> None:
        log.warning("%s has not taken the run's record in %g s; going on", self._folder.url, FLUSH_SECONDS)

    def _run(self) -> None:
        next_round = 0.0
        while True:
            self._wake.clear()
            is_last = self._closing
            self._try(RECORD_FILE, self._write_record)
            self._tried.set()
            if self._keeps_history and (is_last or time.monotonic() >= next_round):
                self._try(HISTORY_FILE, self._write_history)
                next_round = time.monotonic() + _ROUND_SECONDS
            if is_last:
                break
            self._wake.wait(_ROUND_SECONDS)
        if self._history:
            self._history.close()

    def _try(self, name: str, write: Callable[[], None]) -> None:
        try:
            write()
            self._failing.discard(name)
        except RunLost:  # the job ends with that error
            return
        except Exception as error:  # each fsspec backend has errors of its own
            if name not in self._failing:
                log.warning("cannot write the run's record %s in %s: %s", name, self._folder.url, error)
            self._failing.add(name)

    def _write_record(self) -> None:
        record = self._record
        if record and record is not self._written:
            self._folder.write_record(record)
            self._written = record

    def _write_history(self) -> None:
        self._history = self._history or self._open_history()
        reports = [self._reports.popleft() for _ in range(len(self._reports))]
        record = self._record
        if record and record is not self._in_history:
            known = set(map(id, self._in_history.incidents if self._in_history else ()))
            news = tuple(incident for incident in record.incidents if id(incident) not in known)
            reports.append(record.replace(incidents=news))
            self._in_history = record
        self._history_has_news |= not all(isinstance(report, StepReport) for report in reports)
        self._history.add(reports)
        if self._history_has_news or time.monotonic() - self._history_saved > _HISTORY_SECONDS:
            self._history.save()
            self._history_has_news = False
            self._history_saved = time.monotonic()
