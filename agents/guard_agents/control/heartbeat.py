"""What this rank is doing, for the heartbeat that tells a hung rank from those that wait for it."""

import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

from guard.config import GuardConfig
from guard.records import Activity, Motion, Pulse, Wait
from guard_agents.comm.collectives import Collectives
from guard_agents.control.motion import MotionDetector, stream_query
from guard_agents.control.whereabouts import Whereabouts, whereabouts_of
from guard_agents.torch_internals.distributed import unfinished_collective

_STEPS_TIMED = 9
SHARE_OF_THE_GROUPS_TIMEOUT = 1 / 2
"""To tell that a rank is idle takes up to half of `hang_timeout` more."""
_SHORTEST_LOOK = 0.2
"""As a share of the time after which an activity is suspicious."""
_OWN_WORK = (Activity.FETCHING, Activity.STEPPING)


@dataclass(frozen=True)
class _Stillness:
    """A stretch of looks that found the training thread at one place, and not at work."""

    place: object
    since: float
    motion: Motion


def ahead_of_the_groups_timeout(config: GuardConfig, ranks: Collectives) -> GuardConfig:
    """Have a hang reported before the script's process group gives up, and so ends the job."""
    seconds = min(ranks.gather(SHARE_OF_THE_GROUPS_TIMEOUT * ranks.timeout.total_seconds()))
    if "hang_timeout" in config.model_fields_set or seconds >= config.hang_timeout:
        return config
    return config.model_copy(update={"hang_timeout": seconds})


class Heartbeat:
    """What this rank is doing, and since when. The training thread writes it, and the link's reads it."""

    def __init__(self, ranks: Collectives, hang_timeout: float, device: torch.device | None = None) -> None:
        self._ranks = ranks
        self._suspicious_after = min(hang_timeout / 4, 10.0)
        self._now = (Activity.STARTING, time.monotonic())
        self._progressed = 0.0
        self._thread = threading.current_thread()
        self._detector = MotionDetector(ranks.waiter, stream_query(device or torch.device("cpu")))
        self._looking = threading.Lock()
        self._motion = Motion.WORKING
        self._next_look = 0.0
        self._stillness: _Stillness | None = None
        self.is_opaque = False
        """The step holds work of unknown length, such as an evaluation, so time alone shows no hang."""
        self.fetch_seconds = 0.0
        self._body_seconds = 0.0
        self._own_seconds = deque([0.0], maxlen=_STEPS_TIMED)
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
        elif left is Activity.USER_CODE:
            self._body_seconds += now - since
        self._now = (activity, now)
        self.entered[activity] += 1

    def progress(self) -> None:
        """Long work is getting on: the time towards `hang_timeout` starts again. From any thread."""
        self._progressed = time.monotonic()

    def reach_agreement(self, own_seconds: float) -> None:
        # The loop's body counts too. Else a rank that waits for it, in DDP's forward pass, would seem slow.
        self._own_seconds.append(own_seconds + self.fetch_seconds + self._body_seconds)
        self._body_seconds = 0.0
        self._steps_done += 1
        self.enter(Activity.AGREEING)

    def pulse(self) -> Pulse:
        """Return the heartbeat, on any thread. It looks closer at an activity that has lasted long."""
        activity, since = self._now
        pulse = Pulse(
            step=self.step,
            activity=activity,
            seconds=time.monotonic() - max(since, self._progressed),
            steps_done=self._steps_done,
            collectives=self._ranks.collectives_started(),
            own_seconds=statistics.median(self._own_seconds.copy()),
            steps_at_risk=max(0, self.step - self.safe_step),
        )
        if time.monotonic() - since <= self._suspicious_after:
            return pulse
        with self._looking:
            return self._look_closer(pulse, since)

    def _look_closer(self, pulse: Pulse, since: float) -> Pulse:
        frame = sys._current_frames().get(self._thread.ident or 0)
        found = whereabouts_of(frame) if frame else Whereabouts()
        del frame
        motion = Motion.WORKING if found.is_compiling else self._motion_in(found.wait)
        # A first step may tune kernels or fill a shuffle buffer.
        has_time_limit = pulse.activity in _OWN_WORK and not self.is_opaque and self._steps_done > 0
        if has_time_limit and motion is Motion.SPINNING:  # it is overdue even if it computes
            motion = Motion.WORKING
        stillness = self._follow((since, pulse.collectives, found.site, found.wait), motion)
        if stillness is None and not has_time_limit and self._is_open_ended(pulse.activity):
            self.progress()
            activity = Activity.USER_CODE if self.is_opaque else pulse.activity
            return pulse.replace(activity=activity, seconds=0.0, site=found.site)
        is_overdue = pulse.seconds > self._suspicious_after
        return pulse.replace(
            compiling=found.is_compiling,
            debugging=found.is_in_debugger,
            # To query an event would spoil a CUDA graph that a thread at work may be capturing.
            device_behind=stillness is not None and self.is_device_behind(),
            stack=found.stack + _awaited_collective() if is_overdue else "",
            site=found.site,
            code=found.code,
            wait=found.wait,
            motion=stillness.motion if stillness else Motion.WORKING,
            still_seconds=time.monotonic() - max(stillness.since, self._progressed) if stillness else 0.0,
        )

    def _motion_in(self, wait: Wait | None) -> Motion:
        """Repeat the last answer to a frequent caller, since light work would not show in so short a time."""
        if time.monotonic() >= self._next_look:
            self._motion = self._detector.look(self._thread, wait)
            self._next_look = time.monotonic() + _SHORTEST_LOOK * self._suspicious_after
        return self._motion

    def _is_open_ended(self, activity: Activity) -> bool:
        """Return whether signs of work put off the `hang_timeout` of this activity."""
        return activity is Activity.STEPPING or (activity is Activity.FETCHING and self._steps_done == 0)

    def _follow(self, place: object, motion: Motion) -> _Stillness | None:
        before = self._stillness
        if motion is Motion.WORKING:
            self._stillness = None
        elif before is None or before.place != place:
            self._stillness = _Stillness(place, time.monotonic(), motion)
        elif motion is not Motion.IDLE:  # on a busy host, a thread that spins may miss its turn
            self._stillness = _Stillness(place, before.since, motion)
        return self._stillness


def _awaited_collective() -> str:
    found = unfinished_collective()
    return "" if found is None else f"The flight recorder's oldest unfinished collective: {found}\n"
