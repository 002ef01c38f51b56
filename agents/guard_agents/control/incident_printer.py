"""Decides which incidents are printed. All of them are recorded."""

import logging

from guard.records import Action, Incident
from guard.text.messages import parse

log = logging.getLogger("guard")

_LONGEST_GAP = 10
_ALWAYS_PRINTED = 4


class IncidentPrinter:
    """Prints ever fewer of a stretch of skipped steps that fail in the same way, and each in one line."""

    def __init__(self) -> None:
        self._last_skip: Incident | None = None
        self._alike = 0

    def print(self, incident: Incident) -> None:
        if incident.actions != (Action.SKIP,):
            log.warning("%s", incident)
            return
        self._alike = self._alike + 1 if self._is_like_the_last(incident) else 1
        self._last_skip = incident
        if self._alike == 1:
            log.warning("%s", incident)
        elif self._alike <= _ALWAYS_PRINTED:
            log.warning("%s", _in_one_line(incident))
        elif self._alike.bit_count() == 1:
            count = f"That makes {self._alike} such steps. `guard incidents` lists them all."
            log.warning("%s %s", _in_one_line(incident), count)

    def _is_like_the_last(self, skip: Incident) -> bool:
        last = self._last_skip
        if last is None or not 0 < skip.step - last.step <= _LONGEST_GAP:
            return False
        return (skip.kind, skip.phase, skip.where, skip.rank) == (
            last.kind,
            last.phase,
            last.where,
            last.rank,
        )


def _in_one_line(incident: Incident) -> str:
    headline, lines, _ = parse(str(incident))
    return " ".join([headline, *lines.get("Action", "").splitlines()])
