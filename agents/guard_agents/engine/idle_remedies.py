"""Withdraws a remedy that was measured to have no effect, and corrects the incidents that list it."""

from guard.policy import effect_rules
from guard.records import Evidence, Fault, Incident, Kind
from guard_agents.comm.collectives import Collectives
from guard_agents.control.client import CoordinatorClient
from guard_agents.remedies.effects import Effects
from guard_agents.step.progress import Progress


def withdraw_idle_remedies(
    effects: Effects, progress: Progress, coordinator: CoordinatorClient, ranks: Collectives
) -> None:
    """Every rank calls this. It costs a collective only while such a remedy is in force."""
    in_force = effect_rules.in_force(progress.overrides.latest)
    if not in_force:
        return
    ignored = ranks.gather(effects.ignored())
    idle = [action for action in in_force if all(action in of_a_rank for of_a_rank in ignored)]
    if not idle:
        return
    text = "one of the guard's remedies has no effect: the optimizer makes the same update without it"
    incident = Incident(step=progress.index, kind=Kind.NO_EFFECT, message=text)
    fault = Fault(incident=incident, evidence=Evidence(onset=progress.index, inert=tuple(idle)))
    directive = coordinator.decide(fault, progress.overrides, essential=False)
    progress.overrides = directive.overrides
    for earlier in coordinator.incidents:
        if any(action in earlier.actions for action in idle):
            coordinator.correct(effect_rules.corrected(earlier, idle))
    coordinator.note(directive.incident, progress.overrides, topic=directive.id)
    coordinator.confirm(directive, progress.index)
