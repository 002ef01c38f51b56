"""A run's durable checkpoints: written in the background, committed atomically, proved by reading back."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch.distributed import ProcessGroup

from guard.errors import CheckpointError
from guard.records import CheckpointReport, CheckpointState
from guard_agents.checkpoints.catalog import Catalog
from guard_agents.checkpoints.keeper import Keeper
from guard_agents.checkpoints.reader import CheckpointReader
from guard_agents.checkpoints.sharing import require_shared
from guard_agents.checkpoints.storage import Folder
from guard_agents.checkpoints.writer import CheckpointWriter
from guard_agents.comm.exchange import CheckpointUnreachable, on_rank_zero, together

__all__ = ["CheckpointStore", "CheckpointUnreachable"]

logger = logging.getLogger(__name__)


class CheckpointStore:
    """Making one, `save` and `read` are collectives on `group`, a gloo group that nothing else uses.

    `on_report` is called on rank 0, from any thread, at each change of a checkpoint's state.
    """

    def __init__(
        self,
        url: str,
        *,
        keep: int,
        group: ProcessGroup | None,
        on_report: Callable[[CheckpointReport], None],
    ) -> None:
        self._folder = Folder.at(url)
        self._group = group
        self._rank, self._world_size = (0, 1) if group is None else (group.rank(), group.size())
        # One thread does all the work, so the collectives come in the same order on every rank.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="guard-checkpoints")
        self._catalog = Catalog(self._folder)
        self._keeper = Keeper(self._catalog, keep, self._worker, on_report)
        self._latest_save: Future[CheckpointReport] | None = None
        self._has_written = False
        self._warned_of: set[str] = set()
        if group is not None and self._world_size > 1:
            require_shared(self._folder, group)

    def list(self) -> list[CheckpointReport]:
        """The committed checkpoints, oldest first. Raises CheckpointUnreachable in an outage."""
        return self._keeper.reports()

    def save(
        self, tree: Any, *, step: int, revision: int, may_be_non_finite: Collection[str] = ()
    ) -> Future[CheckpointReport]:
        """Leave `tree` alone until the future is done. It gives the same report or error on every rank."""
        self._latest_save = self._worker.submit(self._save, tree, step, revision, may_be_non_finite)
        return self._latest_save

    def read(self, name: str, like: Any) -> Any:
        """The tree that this rank saved, sharded as `like` is."""
        return self._worker.submit(self._read, name, like).result()

    def mark(self, name: str, state: CheckpointState, reason: str = "") -> None:
        """On rank 0. Marking a checkpoint that retention has deleted does nothing."""
        self._keeper.mark(name, state, reason)

    def close(self) -> None:
        if self._latest_save is not None:
            self._latest_save.exception()  # it queues its own tidying, which shutting down would refuse
        self._worker.shutdown()

    def _save(
        self, tree: Any, step: int, revision: int, may_be_non_finite: Collection[str]
    ) -> CheckpointReport:
        started = time.monotonic()
        name = self._on_rank_zero(lambda: self._begin(step, revision))
        writer = CheckpointWriter(self._folder / name, self._group)
        try:
            writer.write(tree, step, revision, may_be_non_finite)
            self._warn_once(writer.left_out)
            written = CheckpointReport(**self._on_rank_zero(lambda: self._announce_written(name)))
            reason = writer.verify()
            state = CheckpointState.REJECTED if reason else CheckpointState.VERIFIED
            judged = written.replace(state=state, reason=reason, seconds=time.monotonic() - started)
            report = CheckpointReport(**self._on_rank_zero(lambda: self._record(judged)))
        except CheckpointError:
            if self._rank == 0:
                self._discard(name)
            raise
        return report

    def _begin(self, step: int, revision: int) -> str:
        name = self._catalog.new_name(step, revision)
        if not self._has_written:
            self._keeper.clear_debris()
            self._has_written = True
        return name

    def _announce_written(self, name: str) -> dict[str, Any]:
        report = self._catalog.report(name)
        if report is None:
            raise CheckpointError(f"checkpoint {name} vanished right after it was written")
        self._keeper.announce(report)
        return report.model_dump(mode="json")

    def _record(self, report: CheckpointReport) -> dict[str, Any]:
        self._catalog.record(report)
        self._keeper.remember(report)
        self._keeper.announce(report)
        self._keeper.tidy_soon()
        return report.model_dump(mode="json")

    def _discard(self, name: str) -> None:
        """Remove a failed write. What an outage leaves behind goes after the next save."""
        with contextlib.suppress(CheckpointError):
            report = self._catalog.report(name)
            if report is not None and report.state is CheckpointState.VERIFIED:
                return  # only the last exchange failed, and retention may be counting on it already
            self._catalog.remove(name)
            if report is not None:
                self._keeper.announce(report.replace(state=CheckpointState.DELETED))

    def _read(self, name: str, like: Any) -> Any:
        trees = []

        def read_and_verify() -> None:
            reader = CheckpointReader(self._folder / name)
            trees.append(reader.tree(like, self._rank, self._world_size))
            reader.verify_unread(self._rank, self._world_size)

        together(read_and_verify, self._group)
        return trees[0]

    def _on_rank_zero(self, work: Callable[[], Any]) -> Any:
        return on_rank_zero(work, self._group)

    def _warn_once(self, left_out: dict[str, str]) -> None:
        for path in sorted(left_out.keys() - self._warned_of):
            logger.warning(
                "checkpoints leave out %s: a %s cannot be stored, so a restore keeps the live one",
                path,
                left_out[path],
            )
        self._warned_of.update(left_out)
