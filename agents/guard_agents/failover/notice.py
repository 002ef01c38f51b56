"""Says when a lost worker would cost more than the manual promises, and when that is over."""

import logging
import time

log = logging.getLogger("guard")

PATIENCE_SECONDS = 10.0
"""A gap that closes sooner puts too little at risk to speak of."""


class Notice:
    """One condition that the user is to hear of. It is told once for each reason, however often it recurs."""

    def __init__(self, warning: str, all_clear: str, *, waits: bool) -> None:
        """`warning` has a `%s` for the reason. With `waits`, it is given only once the condition lasts."""
        self._warning = warning
        self._all_clear = all_clear
        self._waits = waits
        self._since: float | None = None
        self._told: set[str] = set()
        self._owes_all_clear = False

    def update(self, reason: str | None) -> None:
        """Call this often, with the reason why the condition holds, or with None if it does not."""
        if reason is None:
            if self._owes_all_clear:
                log.warning("%s", self._all_clear)
            self._owes_all_clear = False
            self._since = None
            return
        now = time.monotonic()
        if self._since is None:
            self._since = now
        has_lasted = not self._waits or now - self._since >= PATIENCE_SECONDS
        if has_lasted and reason not in self._told:
            self._told.add(reason)
            self._owes_all_clear = True
            log.warning(self._warning, reason)
