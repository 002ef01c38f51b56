"""Gets a fault decided, and carries out the directive. It is the one place that does."""

from collections.abc import Callable
from typing import Any, NoReturn

from guard import policy
from guard.detectors import Alarm
from guard.errors import Halted, RestartRequested
from guard.records import Action, Activity, Directive, Fault, Incident, Kind
from guard_agents.control.client import CoordinatorClient
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.remedies.precision import available_precisions
from guard_agents.restore.restore_points import RestorePoints
from guard_agents.restore.run_state import RunState
from guard_agents.step.runner import Stepper

_RESTART_EXIT_CODE = 75
_STREAM_GOES_ON = (
    "The data is a one-shot stream, so it goes on forward: the batches since then are not seen again."
)


class Recovery:
    def __init__(
        self,
        stepper: Stepper,
        state: RunState,
        points: RestorePoints,
        coordinator: CoordinatorClient,
        heartbeat: Heartbeat,
    ) -> None:
        self._stepper = stepper
        self._state = state
        self._points = points
        self._coordinator = coordinator
        self._heartbeat = heartbeat
        self.rollbacks = 0
        """In this process. Whoever holds something that a rollback outdates compares this count."""

    def context(self, onset: int) -> dict[str, Any]:
        """The evidence that takes no experiment."""
        stepper = self._stepper
        return {
            "onset": onset,
            "cause": stepper.trends.schedule_as_cause(onset),
            "grad_norm": stepper.trends.usual_grad_norm,
            "pruned_at": stepper.effects.pruner.pruned_at,
            "earliest_restore": self._points.earliest(),
            "adversarial": len(stepper.watched.optimizers) > 1,
            "wrapped_half_weights": stepper.effects.has_half_weights and bool(stepper.ddp.wrappers),
            "supervised": self._coordinator.supervised,
            "precisions": available_precisions(stepper.watched.device),
        }

    def resolve(
        self, fault: Fault, *, essential: bool = True, put_back: Callable[[], None] | None = None
    ) -> Directive | None:
        """Raises if the run is to end here. `put_back` returns a fetched batch, before the state is saved."""
        state = self._state
        self._heartbeat.enter(Activity.RECOVERING)
        directive = self._coordinator.decide(fault, state.overrides, essential=essential)
        if directive is None:
            return None
        state.overrides = directive.overrides
        incident = self._coordinator.note(
            self._as_carried_out(directive, put_back is not None), state.overrides
        )
        if directive.rollback_to is not None:
            if self._points.go_back(directive.rollback_to) is None:
                self.halt_with_no_way_back(incident)
            self._points.durable.passed(state.index)
            self._heartbeat.step, put_back = state.index, None
            self.rollbacks += 1
        self._points.durable.review(state.overrides, self._stepper.trends.monitor.settled_before)
        self._coordinator.confirm(directive, state.index)
        if Action.RESTART in incident.actions:
            self._save_for_exit(put_back)
            raise RestartRequested(_RESTART_EXIT_CODE, str(incident))
        if Action.HALT in incident.actions and incident.kind is not Kind.COMMAND:
            self._stepper.effects.cast_weights(state.overrides.latest)
            self._save_for_exit(put_back)
            raise Halted(incident)
        return directive

    def answer_alarm(self, alarm: Alarm) -> bool:
        """Returns whether the run was rolled back."""
        if self._state.overrides.tolerates(alarm.kind, alarm.onset):
            return False
        context = self.context(alarm.onset)
        del context["onset"]
        directive = self.resolve(policy.fault_from_alarm(alarm, **context))
        return directive is not None and directive.rollback_to is not None

    def halt_with_no_way_back(self, incident: Incident) -> NoReturn:
        text = f"{incident.message.rstrip('.')}. Halted because no sound restore point is left to go back to."
        halt = Incident(**incident.model_dump(exclude={"id", "time"})).replace(
            message=text, actions=(Action.HALT,)
        )
        raise Halted(self._coordinator.note(self._stepper.ranks.share(Incident, [halt])[0]))

    def _as_carried_out(self, directive: Directive, mid_step: bool) -> Incident:
        incident, state = directive.incident, self._state
        if state.cursor is None or state.cursor.can_rewind:
            return incident
        if directive.rollback_to is not None:
            return incident.replace(message=f"{incident.message} {_STREAM_GOES_ON}")
        if mid_step and state.index < incident.step:
            text = f"{incident.message} The update had landed, so the run is back at step {state.index}."
            return incident.replace(
                message=f"{text} {_STREAM_GOES_ON}", actions=(Action.ROLLBACK, *incident.actions)
            )
        return incident

    def _save_for_exit(self, put_back: Callable[[], None] | None) -> None:
        stepper, state = self._stepper, self._state
        if put_back is not None:
            put_back()
            stepper.effects.pruner.revert()  # the next start may need the weights that this step pruned
        self._heartbeat.enter(Activity.SAVING)
        unsound = stepper.ranks.any(bool(stepper.soundness.unsound(stepper.soundness.model_tensors())))
        if state.updates and not unsound:
            self._points.save(wait=True)
