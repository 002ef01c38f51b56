"""Weights & Biases."""

import sys
from collections.abc import Iterable
from typing import Any, Self

from guard.records import Action
from guard_agents.model.heap import alive
from guard_agents.trackers.tracker import Entry, Tracker

_AXIS = "guard/step"
_LONGEST_TITLE, _LONGEST_TEXT = 64, 4096
_SECONDS_BETWEEN_LIKE_ALERTS = 300


class WandB(Tracker):
    """Values in the row that the script has open, and an alert for each incident."""

    name = "W&B"

    def __init__(self, run: Any) -> None:
        self._run = run

    @classmethod
    def among(cls, things: Iterable[Any]) -> Self | None:
        kind = getattr(sys.modules.get("wandb.sdk.wandb_run"), "Run", None)
        return next(map(cls, alive(kind, things)), None) if kind else None

    @classmethod
    def active(cls) -> Self | None:
        return cls.among([getattr(sys.modules.get("wandb"), "run", None)])

    def write(self, entry: Entry) -> None:
        for name in entry.scalars:
            self._run.define_metric(name, step_metric=_AXIS)
        # A commit or a `step` would move W&B's counter, and it drops what the script logs below that.
        self._run.log({**entry.scalars, _AXIS: entry.step}, commit=False)
        if (incident := entry.incident) is None:
            return
        outcome = ", ".join(incident.actions) or "warning"
        self._run.alert(
            title=f"guard: {incident.kind} ({outcome})"[:_LONGEST_TITLE],
            text=str(incident)[:_LONGEST_TEXT],
            level="ERROR" if Action.HALT in incident.actions else "WARN" if incident.actions else "INFO",
            wait_duration=_SECONDS_BETWEEN_LIKE_ALERTS,
        )
        self._run.summary["guard/last_incident"] = str(incident)
