"""Rank 0's bookkeeping: records each checkpoint's state, and deletes what is no longer needed."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Executor

from guard.errors import CheckpointError
from guard.records import CheckpointReport, CheckpointState
from guard_agents.checkpoints.catalog import Catalog, Listing
from guard_agents.checkpoints.retention import expired

logger = logging.getLogger(__name__)


class Keeper:
    """It deletes on the thread that saves and reads, so never a checkpoint that is in use."""

    def __init__(
        self, catalog: Catalog, keep: int, worker: Executor, on_report: Callable[[CheckpointReport], None]
    ) -> None:
        self._catalog, self._keep, self._worker, self._on_report = catalog, keep, worker, on_report
        self._lock = threading.Lock()
        self._marks: dict[str, CheckpointReport] = {}
        """The states set by `mark`, which hold even while the storage cannot record them."""
        self._listed: dict[str, CheckpointReport] = {}
        self._unrecorded: set[str] = set()
        self._doomed: set[str] = set()
        self._tidy_is_due = False

    def reports(self) -> list[CheckpointReport]:
        listing = self._catalog.scan()
        with self._lock:
            self._listed = {report.name: report for report in self._current(listing)}
            about_to_go = self._expired(listing) if self._tidy_is_due else []
            return [report for report in self._current(listing) if report not in about_to_go]

    def mark(self, name: str, state: CheckpointState, reason: str) -> None:
        with self._lock:
            known = self._marks.get(name) or self._listed.get(name) or self._catalog.report(name)
            if known is None or name in self._doomed:
                return
            report = self._marks[name] = known.replace(state=state, reason=reason)
            self._unrecorded.add(name)
            try:
                self._record_marks()
            except CheckpointError as error:
                logger.warning("could not record that checkpoint %s is %s: %s", name, state, error)
        self.announce(report)
        self.tidy_soon()

    def announce(self, report: CheckpointReport) -> None:
        try:
            self._on_report(report)
        except Exception:
            logger.exception("could not report checkpoint %s", report.name)

    def remember(self, report: CheckpointReport) -> None:
        """Spares a later `mark` from reading the storage, which may be down by then."""
        with self._lock:
            self._marks[report.name] = report

    def tidy_soon(self) -> None:
        self._tidy_is_due = True
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting; the next start will tidy
            self._worker.submit(self.tidy)

    def clear_debris(self) -> None:
        """Before the first write, which may need the room that a killed one took."""
        with contextlib.suppress(CheckpointError):
            for name in self._catalog.scan().debris:
                self._catalog.remove(name)

    def tidy(self) -> None:
        try:
            listing = self._catalog.scan()
            with self._lock:
                self._record_marks()  # nothing is deleted on the strength of a state that a crash would lose
                going = self._expired(listing)
                self._doomed &= {report.name for report in listing.reports}
                self._doomed.update(report.name for report in going)
                self._tidy_is_due = False
            for name in listing.debris:
                self._catalog.remove(name)
            for report in listing.reports:
                if report.name in self._doomed:
                    self._catalog.remove(report.name)
                    with self._lock:
                        self._marks.pop(report.name, None)
                        self._listed.pop(report.name, None)
                    self.announce(report.replace(state=CheckpointState.DELETED))
        except CheckpointError as error:
            logger.warning("could not delete old checkpoints; will try again: %s", error)

    def _record_marks(self) -> None:
        for name in sorted(self._unrecorded):
            self._catalog.record(self._marks[name])
            self._unrecorded.remove(name)

    def _current(self, listing: Listing) -> list[CheckpointReport]:
        return [
            report if report.state is CheckpointState.REJECTED else self._marks.get(report.name, report)
            for report in listing.reports
            if report.name not in self._doomed
        ]

    def _expired(self, listing: Listing) -> list[CheckpointReport]:
        ours = [report for report in self._current(listing) if report.name not in listing.from_newer_release]
        return expired(ours, self._keep)
