"""The rule for a remedy that was measured to have no effect."""

from typing import Any

from guard.policy.case import Case, Plan
from guard.records import Action, Incident, Kind, Overrides, Settings

SETTING_OF = {Action.LOWER_LR: "lr_factor", Action.CLIP_GRADIENTS: "clip_norm"}
"""The remedies whose effect on an update is measured, each with its field of `Settings`."""
_WORDS = {Action.LOWER_LR: "the lower learning rate", Action.CLIP_GRADIENTS: "gradient clipping"}


def in_force(settings: Settings) -> list[Action]:
    unchanged = Settings()
    return [each for each, name in SETTING_OF.items() if getattr(settings, name) != getattr(unchanged, name)]


def for_no_effect(case: Case) -> Plan:
    idle = [action for action in in_force(case.settings) if action in case.evidence.inert]
    changes: dict[str, Any] = {SETTING_OF[each]: getattr(Settings(), SETTING_OF[each]) for each in idle}
    return Plan(f"dropped {_named(idle)}, which will not be tried again", changes=changes)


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
    return incident.replace(
        actions=tuple(action for action in incident.actions if action not in listed),
        message=f"{incident.message} Correction: {_named(listed)} turned out to have no effect.",
    )


def _named(actions: list[Action]) -> str:
    return " and ".join(_WORDS[action] for action in actions)
