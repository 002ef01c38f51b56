"""The one path from a fault to the policy, and the one place that carries out what it decides."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

from guard import policy
from guard.config import GuardConfig
from guard.endings import Halted, RestartRequested
from guard.policy import advice
from guard.records import Action, Activity, Directive, Evidence, Fault, Incident, Kind
from guard.text.messages import counted
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.diagnosis.lost_time import LostTime
from guard_agents.engine.form import Form, Rollback
from guard_agents.engine.idle_remedies import withdraw_idle_remedies
from guard_agents.engine.withheld import WithheldRemedies
from guard_agents.model.watched import Watched
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.step.detectors import Detectors
from guard_agents.step.finiteness import FinitenessCheck
from guard_agents.step.progress import Progress

_RESTART_EXIT_CODE = 75
_RAISING_TOGETHER_SECONDS = 10.0
_CAN_WAIT = (Kind.COMMAND, Kind.QUIET_STRETCH, Kind.LOSS_SPIKE, Kind.DAMAGE, Kind.BAD_STRETCH)
"""Training is sound without a decision on these."""


class Resolution(NamedTuple):
    """What was done about a fault."""

    incident: Incident
    rolled_back: bool = False


class FaultHandler:
    """Takes every fault, be it of a step, an alarm, an audit or an operator."""

    def __init__(
        self,
        form: Form,
        config: GuardConfig,
        coordinator: CoordinatorClient,
        points: RestorePoints,
        progress: Progress,
        detectors: Detectors,
        watched: Watched,
        applier: SettingsApplier,
        finiteness: FinitenessCheck,
        ranks: Collectives,
        heartbeat: Heartbeat,
        lost: LostTime,
        withheld: WithheldRemedies,
    ) -> None:
        self._form = form
        self._config = config
        self._coordinator = coordinator
        self._points = points
        self._progress = progress
        self._detectors = detectors
        self._watched = watched
        self._applier = applier
        self._finiteness = finiteness
        self._ranks = ranks
        self._heartbeat = heartbeat
        self._lost = lost
        self._withheld = withheld

    def handle(
        self, fault: Fault, examine: Callable[[Fault], Fault], *, mid_step: bool = False
    ) -> Resolution:
        """Raises if the run is to end here. `mid_step`: a batch is fetched, and not yet trained on."""
        with self._lost.counting():
            self.withdraw_idle_remedies()
            return self._handle(fault, examine, mid_step)

    def withdraw_idle_remedies(self) -> None:
        withdraw_idle_remedies(self._applier.effects, self._progress, self._coordinator, self._ranks)

    def _handle(self, fault: Fault, examine: Callable[[Fault], Fault], mid_step: bool) -> Resolution:
        progress = self._progress
        self._heartbeat.enter(Activity.RECOVERING)
        reached = max(progress.index, fault.incident.step)  # before trials train on from there
        crosses_an_edit = fault.evidence.onset < progress.floor
        fault = self._with_context(fault)
        scripts_rate = fault.evidence.rate
        if self._needs_no_decision(fault):
            return Resolution(fault.incident)
        fault = examine(fault)
        self._heartbeat.enter(Activity.RECOVERING)
        is_essential = fault.incident.kind not in _CAN_WAIT
        directive = self._coordinator.decide(fault, progress.overrides, essential=is_essential)
        progress.overrides = directive.overrides
        incident = self._withheld.added_to(directive.incident, fault, progress.overrides, self._is_spoilt)
        if scripts_rate and Action.LOWER_LR in incident.actions:
            lowered = scripts_rate * progress.overrides.latest.lr_factor
            incident = incident.adding(
                action=f"the script's latest rate of {scripts_rate:.3g} becomes {lowered:.3g}"
            )
        target = self._target_of(directive)
        rolled_back = target is not None
        if target is not None:
            incident = self._roll_back(target, reached, incident, fault)
        elif mid_step and progress.index < incident.step:  # a stream could not be trained on again
            incident = self._with_rollback(incident, progress.index, incident.step - progress.index)
        if directive.rollback_to is None and Action.RESET_OPTIMIZER in incident.actions:
            self._applier.reset_optimizers(self._watched.keys_at(progress.overrides.remedies[-1].reset))
        incident = self._form.with_units(incident)
        if rolled_back or Action.HALT in incident.actions:
            incident = advice.minding_mistakes(incident, self._coordinator.incidents)
        if policy.is_harmless_rise(fault, incident, self._config, crosses_an_edit=crosses_an_edit):
            incident = self._coordinator.note_quietly(incident, progress.overrides)
        else:
            incident = self._coordinator.note(incident, progress.overrides)
        self._points.review()
        self._coordinator.confirm(directive, progress.index)
        is_in_a_step = mid_step and not rolled_back
        if Action.RESTART in incident.actions:
            self._save_for_exit(is_in_a_step=is_in_a_step)
            request = RestartRequested(_RESTART_EXIT_CODE, str(incident))
            request.incident = incident
            raise request
        if Action.HALT in incident.actions and incident.kind is not Kind.COMMAND:
            self._applier.cast_weights(progress.overrides.latest)
            self._save_for_exit(is_in_a_step=is_in_a_step)
            raise Halted(incident)
        return Resolution(incident, rolled_back)

    def halt_for_lack_of_restore_point(self, incident: Incident) -> NoReturn:
        halt = Incident(**incident.model_dump(exclude={"id", "time"})).replace(actions=(Action.HALT,))
        halt = halt.adding(
            action="halted because no good snapshot or checkpoint is left to roll back to",
            advice="do not use the weights in memory. Resume from a checkpoint that `guard check` passes",
        )
        raise Halted(self._coordinator.note(self._ranks.share(Incident, [halt])[0]))

    def save_before_raising(self) -> None:
        """Save for an error of the script's that is about to propagate, perhaps on this rank alone."""
        if self._ranks.all_arrive(_RAISING_TOGETHER_SECONDS):
            self._save_for_exit(is_in_a_step=True)

    def _with_context(self, fault: Fault) -> Fault:
        """Adds the evidence that is the same whatever found the fault."""
        # An operator may ask for any step that happens to be there.
        onset = 0 if fault.command is not None else fault.evidence.onset
        inert = self._ranks.gather(self._detectors.inert_actions())
        known_rate = self._detectors.rate_known_to_work(fault.evidence.onset)
        evidence: Evidence = fault.evidence.replace(
            onset=max(fault.evidence.onset, self._progress.floor),
            rate=self._detectors.jumps.lr,
            rate_known_to_work=fault.evidence.rate_known_to_work or known_rate,
            pruned_at=self._applier.pruned_at,
            earliest_restore=self._points.earliest(onset),
            adversarial=self._ranks.any(self._detectors.is_adversarial),
            inert=tuple(action for action in Action if all(action in each for each in inert)),
            wrapped_half_weights=self._applier.needs_new_wrapper,
            supervised=self._coordinator.supervised,
            precisions=self._form.precisions(),
        )
        return fault.replace(evidence=evidence)

    def _needs_no_decision(self, fault: Fault) -> bool:
        overrides = self._progress.overrides
        if overrides.tolerates(fault.incident.kind, fault.evidence.onset):
            return True
        is_a_suggestion = fault.evidence.cause == "rough_start"
        return is_a_suggestion and not policy.decide(fault, overrides, self._config).incident.actions

    def _target_of(self, directive: Directive) -> int | None:
        """Return the step to go back to. An inexact replay calls for a rollback whatever was decided."""
        steps = (directive.rollback_to, self._progress.inexact_since)
        return min((step for step in steps if step is not None), default=None)

    def _roll_back(self, target: int, reached: int, incident: Incident, fault: Fault) -> Incident:
        """Go back, and return the decided `incident` as it was carried out."""
        progress = self._progress
        updates = progress.updates
        tree = self._points.go_back(target)
        if tree is None:
            self._coordinator.note(fault.incident, progress.overrides)  # for the remedy did not happen
            self.halt_for_lack_of_restore_point(fault.incident)
        progress.inexact_since = None
        progress.replay_floor = min(progress.replay_floor, progress.index)
        self._heartbeat.step = progress.index
        step = tree["run"]["index"]
        rollback = Rollback(step, reached - step, updates - progress.updates, fault.evidence)
        return self._with_rollback(incident, step, self._form.after_rollback(rollback))

    def _with_rollback(self, incident: Incident, step: int, lost: int) -> Incident:
        """Name the step that the run is really back at, which may lie before the one that was asked for."""
        self._lost.steps += lost
        sentences = [
            "" if Action.ROLLBACK in incident.actions else "the diagnosis itself needed a rollback",
            f"the model and optimizer are back at step {step} ({counted(lost, 'step')} of training undone)",
            self._form.describe_data_after_rollback(),
        ]
        actions = dict.fromkeys((Action.ROLLBACK, *incident.actions))
        return incident.adding(action=sentences).replace(actions=tuple(actions))

    def _is_spoilt(self) -> bool:
        return self._ranks.any(not self._finiteness.model_is_finite())

    def _save_for_exit(self, *, is_in_a_step: bool) -> None:
        if is_in_a_step:
            self._form.abandon_step()
        self._heartbeat.enter(Activity.SAVING)
        if not self._is_spoilt() and self._progress.updates:
            self._points.save(final=True)
