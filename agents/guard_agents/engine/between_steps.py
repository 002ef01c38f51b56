"""What happens between steps: restore points, audits, operators' commands and preemption."""

import math
from collections.abc import Mapping

from guard import policy
from guard.assignment import SIGTERM_SEEN
from guard.config import GuardConfig
from guard.errors import Preempted
from guard.policy.case import PROGRESS_STEPS
from guard.records import Action, Command, Evidence, Fault, Incident, Kind, Phase
from guard_agents.audits.auditor import Auditor
from guard_agents.audits.replicas import Replicas
from guard_agents.control.client import CoordinatorClient
from guard_agents.diagnosis.diagnosis import bad_state
from guard_agents.engine.faults import Recovery
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.restore.run_state import RunState
from guard_agents.step.runner import Stepper
from guard_agents.step.verdict import Signals

_PREEMPTED_EXIT_CODE = 143
_REVIEW_EVERY = 10
_STEPS_TO_DIVERGE_UNWRAPPED = 5


class Upkeep:
    """All ranks take the same branches here, since they go only by what the step's collective told them."""

    def __init__(
        self,
        config: GuardConfig,
        stepper: Stepper,
        state: RunState,
        points: RestorePoints,
        auditor: Auditor,
        recovery: Recovery,
        coordinator: CoordinatorClient,
    ) -> None:
        self._config = config
        self._stepper = stepper
        self._state = state
        self._points = points
        self._auditor = auditor
        self._recovery = recovery
        self._coordinator = coordinator
        self._replicas = Replicas(stepper)
        self._heard: Signals | None = None
        self._left_as: list[int] = []
        self._sound_at = self._rollbacks = 0
        self._changed_outside_step = self._bad_metric = self._good_metric = False
        self.expects_change = False
        self.snapshot_soon = False
        self.stopped = False

    def resumed(self, world_size: int) -> None:
        step, size = self._state.index, self._stepper.ranks.size
        self._sound_at = self._replicas.agreed_at = step
        if world_size != size:
            text = (
                f"the run was saved by {world_size} workers and goes on with {size}. "
                "Each carries on at the same batch number of its new share, "
                "so in this epoch some samples are seen twice and some not at all"
            )
            self._coordinator.warn(Kind.RESIZED, step, text)

    def report(self, metrics: Mapping[str, float]) -> None:
        """A lone NaN may be an empty class's score. A NaN loss, or nothing but NaN, is the model's."""
        bad = [name for name, value in metrics.items() if not math.isfinite(value)]
        is_bad = bool(bad) and (len(bad) == len(metrics) or any("loss" in name.lower() for name in bad))
        self._bad_metric |= is_bad
        self._good_metric |= bool(metrics) and not is_bad

    def signals(self) -> Signals:
        """This rank's news for the next collective."""
        points, leads, urgent = self._points, self._stepper.ranks.rank == 0, self._changed_outside_step
        news = Signals(
            command=leads and self._coordinator.command_waiting,
            preempted=SIGTERM_SEEN.is_set(),
            snapshot_due=(leads or urgent) and points.snapshot_is_due(urgent),
            checkpoint_due=leads and points.durable.time_is_up,
            saving=points.durable.is_saving,
            expects_change=self.expects_change,
            bad_metric=self._bad_metric,
            good_metric=self._good_metric,
        )
        self.expects_change = self._bad_metric = self._good_metric = False
        return news

    def hear(self, signals: Signals) -> None:
        self._heard, step = signals, self._state.index
        if signals.expects_change:
            self._stepper.trends.expect_change()
        if signals.bad_metric or signals.good_metric:
            self._points.durable.note_validation(step, passed=not signals.bad_metric)
        if signals.bad_metric:
            text = "a validation result is not finite, so no checkpoint since the last good one is healthy"
            self._coordinator.warn(Kind.BAD_METRIC, step, text)

    def after_step(self) -> None:
        self._left_as = self._stepper.write_marks()

    @property
    def weights_were_written_to(self) -> bool:
        """Since the last step, on this rank."""
        return bool(self._left_as) and self._left_as != self._stepper.write_marks()

    def after_epoch_end(self) -> None:
        """Keep what the user's callback did, so that it seldom has to run again."""
        self.notice_outside_changes()
        if self._points.durable.last_step is None:
            self._points.save()
        else:
            self._points.snapshot()

    def before_step(self) -> None:
        """May roll the run back, or end it."""
        signals, self._heard = self._heard, None
        self.notice_outside_changes()
        if signals is not None:
            self._act_on(signals)
        wants_snapshot = self.snapshot_soon or bool(signals and signals.snapshot_due)
        self.snapshot_soon = False
        state, points = self._state, self._points
        wants_checkpoint = points.durable.is_due(state.index) or bool(signals and signals.checkpoint_due)
        if self.stopped:
            return
        self._catch_up_with_rollback()
        audit_is_due = self._auditor.is_due(state.index)
        if (wants_checkpoint or audit_is_due) and not self._state_is_sound():
            return
        if audit_is_due:
            self._coordinator.take_notices()
            with_masters = self._stepper.effects.uses_masters(state.overrides.settings_at(state.index))
            self._auditor.open_window(state.index, with_masters)
        if wants_checkpoint:
            points.save()
        elif wants_snapshot:
            points.snapshot()
        self._changed_outside_step &= not (wants_checkpoint or wants_snapshot)
        if state.index % _REVIEW_EVERY == 0:
            points.durable.review(state.overrides, self._stepper.trends.monitor.settled_before)
            self._ease_back()
            self._check_the_start()

    def finish(self, *, save_again: bool) -> bool:
        """The last audit and checkpoint. Returns False if the audit rolled the run back."""
        state, points, monitor = self._state, self._points, self._stepper.trends.monitor
        self._stepper.refresh()
        self.hear(Signals(*map(bool, self._stepper.ranks.sum(self.signals()))))
        self._heard = None
        self._auditor.close_window(state.index)
        self._coordinator.take_notices()
        if not self._state_is_sound():
            return False
        if (since := monitor.high_since) is not None:
            text = f"the run ends in a rise of the loss that began at step {since}, too soon to judge it"
            self._coordinator.warn(Kind.LOSS_SPIKE, state.index, text, topic=f"ending at {state.index}")
        if save_again or points.durable.last_step != state.index:
            points.save(wait=True)
        points.collect()
        points.durable.review(
            state.overrides, state.index if monitor.rising_since is None else monitor.settled_before
        )
        return True

    def notice_outside_changes(self) -> None:
        """A replay cannot repeat what the body of the user's loop did, so a snapshot has to hold it."""
        stepper = self._stepper
        before, groups = stepper.watched.parameters, stepper.watched.group_sizes
        if stepper.refresh():
            self._auditor.start_again()
            self._changed_outside_step = True
            now = stepper.watched.parameters
            self.snapshot_soon |= before.keys() != now.keys()
            are_others = set(map(id, before.values())) != set(map(id, now.values()))
            if are_others or groups != stepper.watched.group_sizes:
                self._points.start_afresh()
        elif self.weights_were_written_to:
            self._changed_outside_step = True
        self._left_as = []
        if self._changed_outside_step and stepper.ranks.size == 1:  # several ranks have to agree on it first
            self.snapshot_soon |= self._points.snapshot_is_due(urgent=True)

    def _catch_up_with_rollback(self) -> None:
        if self._rollbacks == self._recovery.rollbacks:
            return
        self._rollbacks, step = self._recovery.rollbacks, self._state.index
        self._sound_at, self._replicas.agreed_at = (
            min(self._sound_at, step),
            min(self._replicas.agreed_at, step),
        )
        self._auditor.start_again()

    def _act_on(self, signals: Signals) -> None:
        if not signals.saving:
            self._points.collect()
        if signals.command and (command := self._coordinator.take_command()):
            self._obey(command)
        if signals.preempted:
            SIGTERM_SEEN.clear()
            step = self._state.index
            saved = self._state_is_sound() and self._points.save(wait=True)
            text = f"all ranks saved at step {step}" if saved else f"step {step} could not be saved"
            self._coordinator.warn(Kind.PREEMPTED, step, f"a worker got SIGTERM, and {text}", topic=str(step))
            raise Preempted(_PREEMPTED_EXIT_CODE, text)

    def _obey(self, command: Command) -> None:
        step = self._state.index
        if command.verb == "rollback" and command.to_step is None:
            command = command.replace(to_step=self._points.newest_healthy())
        incident = Incident(
            id=command.id, step=step, kind=Kind.COMMAND, message=f"an operator ordered `{command.verb}`"
        )
        evidence = Evidence(**{**self._recovery.context(step), "cause": None})
        directive = self._recovery.resolve(
            Fault(incident=incident, evidence=evidence, command=command), essential=False
        )
        self.stopped = directive is not None and Action.HALT in directive.incident.actions

    def _state_is_sound(self) -> bool:
        """Checks what no step does: every tensor, and the replicas. False if that led to a rollback."""
        stepper, step, context = self._stepper, self._state.index, self._recovery.context
        rollbacks = self._recovery.rollbacks
        if fault := bad_state(stepper, step, lambda: context(self._sound_at)):
            self._recovery.resolve(fault)
        elif self._config.check_replicas and (
            incident := self._replicas.compare(
                step, trained=self._state.updates >= _STEPS_TO_DIVERGE_UNWRAPPED
            )
        ):
            evidence = Evidence(**{**context(self._replicas.agreed_at), "cause": "replicas_differ"})
            self._recovery.resolve(Fault(incident=incident, evidence=evidence))
        else:
            self._sound_at = step
            self._check_moments()
        return rollbacks == self._recovery.rollbacks

    def _check_moments(self) -> None:
        stepper, step = self._stepper, self._state.index
        found = stepper.ranks.gather(stepper.soundness.unsound(stepper.soundness.moments()))
        if keys := list(dict.fromkeys(key for part in found for key in part)):
            watched = stepper.watched
            text = f"the optimizer's moments for {watched.label(keys[0])} have overflowed, so it cannot move"
            where = watched.where(keys[0])
            incident = Incident(
                step=step, kind=Kind.MOMENT_OVERFLOW, message=text, phase=Phase.OPTIMIZER, where=where
            )
            evidence = Evidence(onset=step, parameters=tuple(watched.where(key) or key for key in keys))
            directive = self._recovery.resolve(Fault(incident=incident, evidence=evidence))
            if directive is not None and Action.RESET_OPTIMIZER in directive.incident.actions:
                stepper.effects.reset_optimizers(keys)

    def _ease_back(self) -> None:
        quiet, overrides, step = self._config.lr_recovery_steps, self._state.overrides, self._state.index
        if quiet is None or overrides.latest.lr_factor >= 1:
            return
        last_cut = next(
            (each for each in reversed(overrides.remedies) if Action.LOWER_LR in each.actions), None
        )
        if last_cut is None or last_cut.kind is Kind.COMMAND or step < overrides.remedies[-1].seen_at + quiet:
            return
        incident = Incident(step=step, kind=Kind.QUIET_STRETCH, message=f"the last {quiet} steps were quiet")
        self._recovery.resolve(Fault(incident=incident, evidence=Evidence(onset=step)), essential=False)

    def _check_the_start(self) -> None:
        """After a blow-up in the first steps, a start that is still rough calls for a further cut."""
        state, text = self._state, self._stepper.trends.rough_start
        if text is None or not state.overrides.remedies or state.index > PROGRESS_STEPS:
            return
        incident = Incident(step=state.index, kind=Kind.LOSS_SPIKE, message=text)
        evidence = Evidence(**{**self._recovery.context(0), "cause": "rough_start"})
        fault = Fault(incident=incident, evidence=evidence)
        if policy.decide(fault, state.overrides, self._config).incident.actions:
            self._recovery.resolve(fault, essential=False)
