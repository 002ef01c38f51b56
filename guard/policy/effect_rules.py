"""The rule for a remedy that was measured to have no effect."""

from guard.policy import remedies
from guard.policy.case import Case, Plan
from guard.policy.remedies.contract import MeasuredRemedy
from guard.records import Action, Incident, Kind, Overrides, Settings


def in_force(settings: Settings) -> list[Action]:
    """Return the actions of the remedies that are in force, and whose effect on an update is measured."""
    return [remedy.action for remedy, _ in remedies.in_force(settings) if isinstance(remedy, MeasuredRemedy)]


def for_no_effect(case: Case) -> Plan:
    idle = [action for action in in_force(case.settings) if action in case.evidence.inert]
    changes = {remedy.setting: Settings().value(remedy.setting) for remedy in _measured(idle)}
    return Plan(f"switched off {_named(idle)}, which will not be tried again", changes=changes)


def withdrawn(overrides: Overrides) -> list[Action]:
    """Return the remedies that were dropped for having no effect, since the script last started anew."""
    actions: list[Action] = []
    before = Settings()
    for remedy in overrides.remedies:
        if remedy.kind is Kind.NEW_START and remedy.seen_at == 0:
            actions = []
        elif remedy.kind is Kind.NO_EFFECT:
            actions += [action for action in in_force(before) if action not in in_force(remedy.settings)]
        before = remedy.settings
    return actions


def corrected(incident: Incident, idle: list[Action]) -> Incident:
    """Return the incident without the actions that turned out to have no effect."""
    listed = [action for action in idle if action in incident.actions]
    actions = tuple(action for action in incident.actions if action not in listed)
    return incident.adding(correction=f"{_named(listed)} turned out to have no effect").replace(
        actions=actions
    )


def _measured(actions: list[Action]) -> list[MeasuredRemedy]:
    measured = [remedy for remedy in remedies.REMEDIES if isinstance(remedy, MeasuredRemedy)]
    return [remedy for remedy in measured if remedy.action in actions]


def _named(actions: list[Action]) -> str:
    return " and ".join(remedy.name for remedy in _measured(actions))
