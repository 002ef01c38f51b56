"""What one rank learns between steps, kept until the step's all-reduce has told it to all."""

import math
from collections.abc import Mapping

from guard.records import Kind
from guard.runs.assignment import SIGTERM_SEEN
from guard.text.messages import compose
from guard_agents.comm.barrier import Barrier
from guard_agents.control.client import CoordinatorClient
from guard_agents.failover.failover import Failover
from guard_agents.restore.restore_points import CHECKPOINTS, RestorePoints
from guard_agents.restore.storage_tier import StorageTier
from guard_agents.step.detectors import Detectors
from guard_agents.step.edits import Writes
from guard_agents.step.verdict import Signals

_NO_NEWS = Signals(saving=True, holds_up_copy=True)


class SignalRelay:
    """Collects this rank's signals, and holds the ranks' agreed ones until they are acted on."""

    def __init__(
        self,
        barrier: Barrier,
        coordinator: CoordinatorClient,
        points: RestorePoints,
        storage: StorageTier,
        detectors: Detectors,
        failover: Failover,
        rank: int,
    ) -> None:
        self._barrier = barrier
        self._failover = failover
        self._coordinator = coordinator
        self._points = points
        self._storage = storage
        self._detectors = detectors
        self._leads = rank == 0
        self._agreed = Signals(holds_up_copy=True)
        self._expects_change = self._bad_metric = self._good_metric = False

    def expect_change(self) -> None:
        self._expects_change = True

    def report(self, metrics: Mapping[str, float]) -> None:
        """A lone NaN may be an empty class's score. A NaN loss, or nothing but NaN, is the model's."""
        bad = [name for name, value in metrics.items() if not math.isfinite(value)]
        is_bad = bool(bad) and (len(bad) == len(metrics) or any("loss" in name.lower() for name in bad))
        self._bad_metric |= is_bad
        self._good_metric |= bool(metrics) and not is_bad

    def send(self, writes: Writes) -> Signals:
        """This rank's, for the next all-reduce."""
        leads = self._leads
        signals = Signals(
            command=leads and self._coordinator.command_waiting,
            preempted=SIGTERM_SEEN.is_set(),
            snapshot_due=leads and self._points.has_time_for_snapshot,
            checkpoint_due=leads and self._storage.time_is_up and self._barrier.is_on(CHECKPOINTS),
            saving=self._storage.is_saving,
            expects_change=self._expects_change or writes.is_new_start,
            part_failed=self._barrier.has_untold_failure,
            edited=writes.is_edit,
            wrote_in_body=writes.in_body,
            bad_metric=self._bad_metric,
            good_metric=self._good_metric,
            holds_up_copy=self._failover.holds_up_copy,
        )
        self._expects_change = self._bad_metric = self._good_metric = False
        return signals

    def receive(self, signals: Signals, step: int) -> None:
        self._agreed = signals
        if signals.part_failed:
            self._barrier.tell()
        if signals.expects_change and signals.edited:
            self._detectors.note_new_weights()
        elif signals.expects_change:
            self._detectors.expect_change()
        if signals.bad_metric or signals.good_metric:
            self._storage.note_validation(step, passed=not signals.bad_metric)
        if signals.bad_metric:
            text = compose(
                "a validation result is NaN or inf",
                action="no checkpoint since the last finite result counts as healthy",
                advice="check the validation data, and the model's outputs in eval mode",
            )
            self._coordinator.warn(Kind.BAD_METRIC, step, text)

    def take(self) -> Signals:
        """Those of the last step, once. With no news, a save may still be in flight."""
        agreed = self._agreed
        self._agreed = _NO_NEWS
        return agreed
