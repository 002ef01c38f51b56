"""An embedded coordinator freezes along with rank 0, so rank 1 reports that hang."""

import logging
import time
from collections.abc import Callable

from guard.records import Pulse
from guard.text.messages import compose
from guard_agents.control.repeater import Repeater

log = logging.getLogger("guard")


class LeaderWatch:
    """Prints a hang once this rank has waited for `hang_timeout`, with no word from rank 0 in that time."""

    def __init__(
        self, pulse: Callable[[], Pulse], heard_at: Callable[[], float], host: str, hang_timeout: float
    ) -> None:
        self._pulse = pulse
        self._heard_at = heard_at
        self._host = host
        self._hang_timeout = hang_timeout
        self._looked_at = time.monotonic()
        self._awake_since = self._looked_at
        self._hung_step: int | None = None
        self._repeater = Repeater(self._look, lambda: None, hang_timeout / 8)

    def close(self) -> None:
        self._repeater.stop()

    def _look(self) -> None:
        now = time.monotonic()
        if now - self._looked_at > self._hang_timeout / 2:  # it was this rank that stood still
            self._awake_since = now
        self._looked_at = now
        silence = now - max(self._heard_at(), self._awake_since)
        if silence < self._hang_timeout / 2:
            if self._hung_step is not None:
                log.warning("rank 0 answers again, after the hang at step %d", self._hung_step)
            self._hung_step = None
        elif self._hung_step is None:
            pulse = self._pulse()  # early, since it takes several looks to tell a wait from work
            if pulse.wait is not None and min(silence, pulse.seconds) >= self._hang_timeout:
                self._hung_step = pulse.step
                log.warning("%s", self._describe(pulse, silence))

    def _describe(self, pulse: Pulse, silence: float) -> str:
        return compose(
            f"step {pulse.step}: the job hangs: rank 0 on {self._host} has been silent for {silence:.0f} s",
            where=f"rank 1 waits at {pulse.site}",
            cause="unknown: the process may be dead or frozen, or its host may be down or cut off",
            action="the guard has not ended the job",
            advice="check that host, then start the job again without it if need be",
        )
