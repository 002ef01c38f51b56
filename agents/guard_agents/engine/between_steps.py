"""What is due between two steps: operators' commands, preemption, audits and restore points."""

from collections.abc import Iterator
from typing import NoReturn

from guard.config import GuardConfig
from guard.endings import Preempted
from guard.records import Command, Evidence, Fault, Incident, Kind, Overrides
from guard.runs.assignment import SIGTERM_SEEN
from guard.text.messages import compose
from guard_agents.audits.auditor import Auditor
from guard_agents.audits.state import StateAudit
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.engine.follow_ups import after_a_new_rate, follow_ups
from guard_agents.engine.signals import SignalRelay
from guard_agents.failover.failover import Failover
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.restore.storage_tier import StorageTier
from guard_agents.step.changes import NO_CHANGE, Change, ModelChanges
from guard_agents.step.detectors import Detectors
from guard_agents.step.edits import ScriptWrites, Writes
from guard_agents.step.progress import Progress
from guard_agents.step.verdict import Signals

_PREEMPTED_EXIT_CODE = 143
_REVIEW_EVERY = 10
_OF_THE_WEIGHTS = (Kind.DAMAGE, Kind.BAD_STRETCH)
"""A rollback gives up the steps that these were seen in."""


class BetweenSteps:
    """All ranks take the same branches here, since they go only by what the step's all-reduce told them.

    The work yields each fault that it meets, and is dropped if that leads to a rollback.
    """

    def __init__(
        self,
        config: GuardConfig,
        relay: SignalRelay,
        points: RestorePoints,
        storage: StorageTier,
        auditor: Auditor,
        state_audit: StateAudit,
        changes: ModelChanges,
        writes: ScriptWrites,
        detectors: Detectors,
        progress: Progress,
        coordinator: CoordinatorClient,
        failover: Failover,
        ranks: Collectives,
    ) -> None:
        self._failover = failover
        self._config = config
        self._relay = relay
        self._points = points
        self._storage = storage
        self._auditor = auditor
        self._state_audit = state_audit
        self._changes = changes
        self._writes = writes
        self._detectors = detectors
        self._progress = progress
        self._coordinator = coordinator
        self._ranks = ranks
        self._snapshot_requested = False
        self._deferred: list[Fault] = []
        self._has_kept_edit = False
        """The present step began with a restore point that holds the script's latest edit."""

    def defer(self, fault: Fault) -> None:
        """On every rank, for a fault that was found in the middle of a step, and is not that step's."""
        self._deferred.append(fault)

    def request_snapshot(self) -> None:
        """On every rank."""
        self._snapshot_requested = True

    def at_new_start(self, step: int) -> Iterator[Fault]:
        """What an earlier start left under this name, beyond this step, no longer leads here."""
        progress = self._progress
        progress.start_at(step)
        self._state_audit.trust(step)
        if any(point.step > step for point in self._storage.points(progress.overrides)) or (
            progress.overrides != Overrides()
        ):
            incident = Incident(
                step=step, kind=Kind.NEW_START, message=f"the script starts again at step {step}"
            )
            yield Fault(incident=incident, evidence=Evidence(onset=step))

    def before_step(self) -> Iterator[Fault]:
        signals, progress = self._relay.take(), self._progress
        self.notice_outside_changes()
        self._has_kept_edit = False
        if self._is_edit_ahead():
            self.accept_edit()
            self._has_kept_edit = True
        elif signals.edited:
            self.accept_edit()
        while self._deferred:
            yield self._deferred.pop()
        yield from after_a_new_rate(progress.index, progress.overrides, self._detectors)
        self._failover.before_step(may_copy=not signals.holds_up_copy)
        if not signals.saving:
            self._points.collect()
        if signals.command:
            yield from self._take_order()
        if signals.preempted or (self._ranks.size == 1 and SIGTERM_SEEN.is_set()):
            yield from self._audit_state()
            self.save_and_exit()
        wants_snapshot = self._snapshot_requested or self._points.snapshot_is_due
        self._snapshot_requested = False
        is_scheduled = self._points.checkpoint_is_scheduled
        wants_checkpoint = is_scheduled or signals.checkpoint_due
        audit_is_due = self._auditor.is_due(progress.index)
        if wants_checkpoint or audit_is_due:
            yield from self._audit_state()
        if audit_is_due:
            self._coordinator.take_notices()
            self._auditor.open_window(progress.index, progress.settings)
        if wants_checkpoint:
            self._points.save(is_timed=not (is_scheduled or wants_snapshot))
        elif wants_snapshot or signals.snapshot_due:
            self._points.snapshot(is_timed=not wants_snapshot)
        if progress.index % _REVIEW_EVERY == 0:
            self._points.review()
            yield from follow_ups(progress.index, progress.overrides, self._detectors, self._config)

    def after_last_step(self, *, save_again: bool) -> Iterator[Fault]:
        """The last audit and checkpoint."""
        step = self._progress.index
        self._changes.refresh()
        self._relay.receive(Signals(*map(bool, self._ranks.sum(self._relay.send(Writes())))), step)
        self._relay.take()
        while self._deferred:
            yield self._deferred.pop()
        self._auditor.close_window(step)
        self._coordinator.take_notices()
        yield from self._audit_state()
        if (since := self._detectors.high_since) is not None:
            text = compose(
                f"the loss rose after step {since}, and was still high when the run ended",
                action="none, since there were too few steps left to tell whether it is a fault",
                advice=f"evaluate the final model against a checkpoint from before step {since}",
            )
            self._coordinator.warn(Kind.LOSS_SPIKE, step, text, topic=f"ending at {step}")
        if warning := self._detectors.last_warning(self._ranks):
            kind, text = warning
            self._coordinator.warn(kind, step, text)
        self._points.collect()
        if save_again or self._storage.last_step != step:
            self._points.save(final=True)
        else:
            self._storage.end_with_last_save()
        self._points.review(step if self._detectors.rising_since is None else None)

    def after_epoch_end(self) -> None:
        """Keep what the user's callback did, so that it seldom has to run again."""
        self.notice_outside_changes()
        self._failover.at_boundary()
        self._points.save() if self._storage.last_step is None else self._points.snapshot()

    def start_afresh(self) -> None:
        """The data is other data now, so nothing older can be restored."""
        self._points.start_afresh()

    def weights_were_written_to(self, *, or_replaced: bool) -> bool:
        """Since the last step, on any rank."""
        is_replaced = or_replaced and self._changes.refresh()
        return self._ranks.any(is_replaced or self._writes.has_written_since_step())

    def after_rollback(self) -> None:
        self._deferred = [fault for fault in self._deferred if fault.incident.kind not in _OF_THE_WEIGHTS]
        self._state_audit.go_back_to(self._progress.index)
        self._auditor.start_again()
        self._writes.forget()

    def accept_edit(self) -> None:
        """Make the present the earliest restore point, since the script has put weights of its own in place.

        A write that leaves NaN, or replicas that differ, is a fault and not an edit. The audit reports it.
        """
        progress = self._progress
        if self._has_kept_edit:
            return
        if (fault := self._state_audit.check(progress.index, progress.updates)) is not None:
            self.defer(fault)
            return
        progress.floor = progress.index
        self._auditor.start_again()
        if self._points.snapshot() is None:
            self._points.start_afresh()

    def _is_edit_ahead(self) -> bool:
        """Should a step that writes weights fail right after an edit, only a snapshot from before undoes it.

        Several ranks hear of an edit only at the step's end, since agreeing sooner would cost a collective.
        """
        if self._ranks.size > 1 or not self._writes.step_writes_weights:
            return False
        return self._writes.has_edited_since_step()

    def notice_outside_changes(self) -> None:
        """Catch up with layers or parameter groups that the script has added, replaced or pruned."""
        change = self._changes.look()
        if change is NO_CHANGE:
            return
        if Change.FORM in change:
            self._auditor.start_again()
        if Change.PARAMETERS in change:
            self._points.start_afresh()
        self._snapshot_requested |= Change.NAMES in change

    def _audit_state(self) -> Iterator[Fault]:
        if fault := self._state_audit.check(self._progress.index, self._progress.updates):
            yield fault

    def _take_order(self) -> Iterator[Fault]:
        """A stop is saved before it is decided, so that nobody is told of a save that then fails."""
        yield from self._audit_state()  # first, since a rollback would drop an order that was already taken
        command = self._coordinator.take_command()
        if command is None:
            return
        order = self._as_fault(command)
        if command.verb == "stop" and not self._points.save(final=True):
            reason = (
                f"step {self._progress.index} could not be saved, so the run trains on. "
                "`guard incidents` says why. To end it unsaved, send the job SIGTERM"
            )
            self._coordinator.refuse(order, self._progress.overrides, reason)
        else:
            yield order

    def _as_fault(self, command: Command) -> Fault:
        step = self._progress.index
        if command.verb == "rollback" and command.to_step is None:
            command = command.replace(to_step=self._points.newest_healthy())
        text = f"an operator ordered `{command.verb}`"
        incident = Incident(id=command.id, step=step, kind=Kind.COMMAND, message=text)
        return Fault(incident=incident, evidence=Evidence(onset=step), command=command)

    def save_and_exit(self) -> NoReturn:
        self._storage.collect(abandon=not self._storage.make_way())  # the grace period is short
        step, is_saved = self._progress.index, self._points.save(final=True)
        text = f"all ranks saved at step {step}" if is_saved else f"step {step} could not be saved"
        resumes_from = "this step" if is_saved else "the newest state that was saved"
        message = compose(
            "the job was preempted: a worker got SIGTERM",
            action=text,
            advice=f"start the same command again, to resume from {resumes_from}",
        )
        self._coordinator.warn(Kind.PREEMPTED, step, message, topic=str(step))
        raise Preempted(_PREEMPTED_EXIT_CODE, text)
