"""What this rank is doing, for the heartbeat that tells a hung rank from those that wait for it."""

import contextlib
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import psutil

from guard.records import Activity, Pulse
from guard_agents.comm.collectives import Collectives
from guard_agents.torch_internals.distributed import unfinished_collective

_SMOOTHING = 0.1
_LEAST_CPU_SHARE = 0.005
_CLOCK_TICKS = 0.015
_STACK_DEPTH = 12
_SCRIPT_FRAMES = 4
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))
_COMPILER_FILES = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py", "utils/cpp_extension.py")


class Heartbeat:
    """What this rank is doing, and since when. The training thread writes it, and the link's reads it."""

    def __init__(self, ranks: Collectives, hang_timeout: float) -> None:
        self._ranks = ranks
        self._suspicious_after = min(hang_timeout / 4, 10.0)
        self._now = (Activity.STARTING, time.monotonic())
        self._progressed = 0.0
        self._thread = threading.current_thread()
        self._cpu_sample = (0.0, 0.0)
        self.is_opaque = False
        """The step holds work of unknown length, such as an evaluation, so only idleness shows a hang."""
        self.fetch_seconds = 0.0
        self._own_seconds = 0.0
        self._steps_done = 0
        self.step = 0
        self.safe_step = 0
        """Where a restart would go on from."""
        self.is_device_behind: Callable[[], bool] = lambda: False
        self.entered = dict.fromkeys(Activity, 0)

    def follow_this_thread(self) -> None:
        self._thread = threading.current_thread()

    def enter(self, activity: Activity) -> None:
        left, since = self._now
        now = time.monotonic()
        if left is Activity.FETCHING:
            self.fetch_seconds = now - since
        self._now = (activity, now)
        self.entered[activity] += 1

    def progress(self) -> None:
        """Long work is getting on: the time towards `hang_timeout` starts again. From any thread."""
        self._progressed = time.monotonic()

    def reach_agreement(self, own_seconds: float) -> None:
        self._own_seconds += _SMOOTHING * (own_seconds + self.fetch_seconds - self._own_seconds)
        self._steps_done += 1
        self.enter(Activity.AGREEING)

    def pulse(self) -> Pulse:
        activity, since = self._now
        is_long = self.is_opaque and time.monotonic() - since > self._suspicious_after
        if is_long and activity is Activity.STEPPING and self._is_computing():
            activity = Activity.USER_CODE
            self._progressed = time.monotonic()
        seconds = time.monotonic() - max(since, self._progressed)
        frame = None
        if seconds > self._suspicious_after:
            frame = sys._current_frames().get(self._thread.ident or 0)
        return Pulse(
            step=self.step,
            activity=activity,
            seconds=seconds,
            steps_done=self._steps_done,
            collectives=self._ranks.collectives_started(),
            compiling=frame is not None and _is_compiling(frame),
            own_seconds=self._own_seconds,
            steps_at_risk=max(0, self.step - self.safe_step),
            device_behind=frame is not None and self.is_device_behind(),
            stack=_stack_of(frame) + _awaited_collective() if frame else "",
        )

    def _is_computing(self) -> bool:
        """Return whether the training thread or a child process has used the CPU since the last look."""
        process = psutil.Process()
        own = (each for each in process.threads() if each.id == self._thread.native_id)
        seconds = sum(each.user_time + each.system_time for each in own)
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                seconds += sum(child.cpu_times()[:2])
        before, then = self._cpu_sample
        self._cpu_sample = (seconds, time.monotonic())
        return abs(seconds - before) > _CLOCK_TICKS + _LEAST_CPU_SHARE * (time.monotonic() - then)


def _stack_of(frame: FrameType) -> str:
    """Format the innermost frames, and the script's own that lead there, however deep they lie."""
    stack = traceback.extract_stack(frame)
    scripts = [each for each in stack[:-_STACK_DEPTH] if not each.filename.startswith(_LIBRARIES)]
    return "".join(traceback.format_list(scripts[-_SCRIPT_FRAMES:] + stack[-_STACK_DEPTH:]))


def _awaited_collective() -> str:
    found = unfinished_collective()
    return "" if found is None else f"The flight recorder's oldest unfinished collective: {found}\n"


def _is_compiling(frame: FrameType) -> bool:
    return any(each.f_code.co_filename.endswith(_COMPILER_FILES) for each, _ in traceback.walk_stack(frame))
