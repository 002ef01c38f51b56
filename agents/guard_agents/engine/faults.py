"""The one path from a fault to the policy, and the one place that carries out what it decides."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

from guard import policy
from guard.config import GuardConfig
from guard.errors import Halted, RestartRequested
from guard.records import Action, Activity, Directive, Evidence, Fault, Incident, Kind
from guard_agents.comm.collective import collective
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.data.feed import Feed
from guard_agents.diagnosis.lost_time import LostTime
from guard_agents.engine.idle_remedies import withdraw_idle_remedies
from guard_agents.model.watched import Watched
from guard_agents.remedies.precision import available_precisions
from guard_agents.remedies.settings import SettingsApplier
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.step.detectors import Detectors
from guard_agents.step.finiteness import FinitenessCheck
from guard_agents.step.progress import Progress

_RESTART_EXIT_CODE = 75
_RAISING_TOGETHER_SECONDS = 10.0
_CAN_WAIT = (Kind.COMMAND, Kind.QUIET_STRETCH, Kind.LOSS_SPIKE)
"""Training is sound without a decision on these."""
_SCRIPT_GOES_ON = "The script's own data and schedule go on forward."
_STREAM_GOES_ON = (
    "The data is a one-shot stream, so it goes on forward: the batches since then are not seen again."
)


class Resolution(NamedTuple):
    """What was done about a fault."""

    incident: Incident
    rolled_back: bool = False


class FaultHandler:
    """Takes every fault, be it of a step, an alarm, an audit or an operator."""

    def __init__(
        self,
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
    ) -> None:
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

    @collective
    def handle(
        self, fault: Fault, feed: Feed | None, examine: Callable[[Fault], Fault], *, mid_step: bool = False
    ) -> Resolution:
        """Raises if the run is to end here. `mid_step`: a batch is fetched, and not yet trained on."""
        with self._lost.counting():
            self.withdraw_idle_remedies()
            return self._handle(fault, feed, examine, mid_step)

    def withdraw_idle_remedies(self) -> None:
        withdraw_idle_remedies(self._applier.effects, self._progress, self._coordinator, self._ranks)

    def _handle(
        self, fault: Fault, feed: Feed | None, examine: Callable[[Fault], Fault], mid_step: bool
    ) -> Resolution:
        progress = self._progress
        self._heartbeat.enter(Activity.RECOVERING)
        if (directive := self._decide(self._with_context(fault, feed), examine)) is None:
            return Resolution(fault.incident)
        progress.overrides = directive.overrides
        incident = self._as_carried_out(directive, feed, mid_step)
        incident = self._coordinator.note(incident, progress.overrides)
        rolled_back = directive.rollback_to is not None
        if directive.rollback_to is not None:
            self._roll_back(directive.rollback_to, incident)
        elif Action.RESET_OPTIMIZER in incident.actions:
            self._applier.reset_optimizers(self._watched.keys_at(progress.overrides.remedies[-1].reset))
        self._points.review()
        self._coordinator.confirm(directive, progress.index)
        unfinished = feed if mid_step and not rolled_back else None
        if Action.RESTART in incident.actions:
            self._save_for_exit(unfinished)
            request = RestartRequested(_RESTART_EXIT_CODE, str(incident))
            request.incident = incident
            raise request
        if Action.HALT in incident.actions and incident.kind is not Kind.COMMAND:
            self._applier.cast_weights(progress.overrides.latest)
            self._save_for_exit(unfinished)
            raise Halted(incident)
        return Resolution(incident, rolled_back)

    @collective
    def halt_for_lack_of_restore_point(self, incident: Incident) -> NoReturn:
        text = f"{incident.message.rstrip('.')}. Halted because no sound restore point is left to go back to."
        halt = Incident(**incident.model_dump(exclude={"id", "time"})).replace(
            message=text, actions=(Action.HALT,)
        )
        raise Halted(self._coordinator.note(self._ranks.share(Incident, [halt])[0]))

    @collective
    def save_before_raising(self, feed: Feed) -> None:
        """For an error of the script's that is about to propagate, perhaps on this rank alone."""
        if self._ranks.all_arrive(_RAISING_TOGETHER_SECONDS):
            self._save_for_exit(feed)

    def _with_context(self, fault: Fault, feed: Feed | None) -> Fault:
        """Adds the evidence that is the same whatever found the fault."""
        # An operator may ask for any step that happens to be there.
        onset = 0 if fault.command is not None else fault.evidence.onset
        inert = self._ranks.gather(self._detectors.inert_actions())
        evidence: Evidence = fault.evidence.replace(
            pruned_at=self._applier.pruned_at,
            earliest_restore=self._points.earliest(onset),
            adversarial=self._ranks.any(self._detectors.is_adversarial),
            inert=tuple(action for action in Action if all(action in each for each in inert)),
            wrapped_half_weights=self._applier.needs_new_wrapper,
            supervised=self._coordinator.supervised,
            precisions=()
            if feed is None or not self._applier.may_change_precision
            else available_precisions(self._watched.device),
        )
        return fault.replace(evidence=evidence)

    def _decide(self, fault: Fault, examine: Callable[[Fault], Fault]) -> Directive | None:
        """None if there is nothing to do or to say."""
        overrides = self._progress.overrides
        if overrides.tolerates(fault.incident.kind, fault.evidence.onset):
            return None
        is_a_suggestion = fault.evidence.cause == "rough_start"
        if is_a_suggestion and not policy.decide(fault, overrides, self._config).incident.actions:
            return None
        fault = examine(fault)
        self._heartbeat.enter(Activity.RECOVERING)
        return self._coordinator.decide(fault, overrides, essential=fault.incident.kind not in _CAN_WAIT)

    def _roll_back(self, step: int, incident: Incident) -> None:
        before = self._progress.index
        if self._points.go_back(step) is None:
            self.halt_for_lack_of_restore_point(incident)
        self._lost.steps += before - self._progress.index
        self._heartbeat.step = self._progress.index

    def _as_carried_out(self, directive: Directive, feed: Feed | None, mid_step: bool) -> Incident:
        incident, index = directive.incident, self._progress.index
        if feed is None and directive.rollback_to is not None:
            return incident.replace(message=f"{incident.message} {_SCRIPT_GOES_ON}")
        went_back = directive.rollback_to is not None or (mid_step and index < incident.step)
        if feed is None or not went_back or feed.can_rewind:
            return incident
        if directive.rollback_to is not None:
            return incident.replace(message=f"{incident.message} {_STREAM_GOES_ON}")
        if mid_step and index < incident.step:
            text = f"{incident.message} The update had landed, so the run is back at step {index}."
            return incident.replace(
                message=f"{text} {_STREAM_GOES_ON}", actions=(Action.ROLLBACK, *incident.actions)
            )
        return incident

    def leave_step(self, feed: Feed) -> None:
        """Goes back to before the fetch of a step that was taken back, for a run that ends there."""
        feed.put_back(self._progress.index)
        self._applier.revert_pruning()  # the next start may need the weights that this step pruned

    def _save_for_exit(self, unfinished: Feed | None) -> None:
        if unfinished is not None:
            self.leave_step(unfinished)
        self._heartbeat.enter(Activity.SAVING)
        if not self._ranks.any(not self._finiteness.model_is_finite()) and self._progress.updates:
            self._points.save(final=True)
