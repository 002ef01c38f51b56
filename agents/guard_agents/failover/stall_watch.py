"""Tells a rank to save where no launcher will. NCCL's collectives raise nothing when a peer is gone."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable

from guard.records import Activity
from guard.runs.assignment import SIGTERM_SEEN
from guard_agents.control.heartbeat import Heartbeat
from guard_agents.failover.agent_store import Silence
from guard_agents.failover.store import Alarm

_LOOK_SECONDS = 0.25
_SILENCE_SECONDS = 30.0
_SILENCE_AFTER_SIGTERM_SECONDS = 4.0
_STEP_AFTER_SIGTERM_SECONDS = 12.0
"""torchrun kills its workers 30 s after SIGTERM. A step that ends before this leads to a checkpoint."""
_IN_A_STEP = (Activity.FETCHING, Activity.STEPPING, Activity.AGREEING)


class StallWatch:
    """A thread that raises the alarm when the training thread stands still, and has reason not to go on."""

    def __init__(self, heartbeat: Heartbeat, silence: Callable[[], Silence], hang_timeout: float) -> None:
        self._heartbeat = heartbeat
        self._silence = silence
        self._hang_timeout = hang_timeout
        self._closed = threading.Event()

    def open(self, on_alarm: Callable[[Alarm], None]) -> None:
        self._closed = threading.Event()
        _signal_pipe().attach()
        threading.Thread(
            target=self._watch, args=(on_alarm, self._closed), name="guard-rescue", daemon=True
        ).start()

    def close(self) -> None:
        self._closed.set()
        _signal_pipe().detach()

    def _watch(self, on_alarm: Callable[[Alarm], None], closed: threading.Event) -> None:
        place = None
        since = time.monotonic()
        raised: Alarm | None = None
        has_sigterm = False
        while not closed.wait(_LOOK_SECONDS):
            has_sigterm |= _signal_pipe().has_brought(signal.SIGTERM) or SIGTERM_SEEN.is_set()
            latest = sum(self._heartbeat.entered.values())
            if latest != place:
                place = latest
                since = time.monotonic()
                raised = None
            if raised and raised.is_fatal:
                continue
            alarm = self._judge(time.monotonic() - since, has_sigterm)
            if alarm and (alarm.is_fatal or not raised):
                raised = alarm
                on_alarm(alarm)

    def _judge(self, stalled: float, has_sigterm: bool) -> Alarm | None:
        silence = self._silence()
        patience = _SILENCE_AFTER_SIGTERM_SECONDS if has_sigterm else _SILENCE_SECONDS
        if min(stalled, silence.seconds) > min(patience, self._hang_timeout):
            return Alarm(f"{silence.who} has been silent for {silence.seconds:.0f} s")
        limit = _STEP_AFTER_SIGTERM_SECONDS if has_sigterm else self._hang_timeout
        if stalled < limit or self._heartbeat.pulse().activity not in _IN_A_STEP:
            return None
        reason = f"the step has not ended in {stalled:.0f} s"
        if silence.seconds > _SILENCE_AFTER_SIGTERM_SECONDS:
            reason += f", and {silence.who} is silent"
        if has_sigterm:
            reason = f"the job got SIGTERM, and {reason}"
        return Alarm(reason, is_fatal=has_sigterm)


class _SignalPipe:
    """Shows a thread the signals that have come. No Python handler runs during a native call."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._is_attached = False
        os.register_at_fork(after_in_child=self.detach)  # a child's signals are not the job's

    def attach(self) -> None:
        """Have Python write each signal's number to the pipe, unless the script uses that hook itself."""
        if threading.current_thread() is not threading.main_thread():
            return
        self.has_brought(signal.SIGTERM)  # empties the pipe
        earlier = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._is_attached = earlier in (-1, self._writer)
        if not self._is_attached:
            signal.set_wakeup_fd(earlier)

    def detach(self) -> None:
        if not self._is_attached or threading.current_thread() is not threading.main_thread():
            return
        self._is_attached = False
        current = signal.set_wakeup_fd(-1)
        if current != self._writer:
            signal.set_wakeup_fd(current)

    def has_brought(self, number: int) -> bool:
        """Return whether this signal has come since the last call."""
        with contextlib.suppress(BlockingIOError):
            return number in os.read(self._reader, 2**16)
        return False


@functools.cache
def _signal_pipe() -> _SignalPipe:
    return _SignalPipe()
