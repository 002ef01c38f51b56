"""Looks for harm that no failed step shows, in a run whose step can be run again."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from guard.detectors import Alarm
from guard.records import Fault, Kind
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.data.feed import Feed
from guard_agents.diagnosis.bad_stretches import StretchWatch
from guard_agents.diagnosis.race import Race
from guard_agents.diagnosis.repeat_check import RepeatCheck
from guard_agents.diagnosis.signs import SignWatch
from guard_agents.step.progress import Progress
from guard_agents.step.runner import StepResult

STRETCHES = Part("watch for stretches of bad data", "They are trained on like any other data")


class DamageWatch:
    """Has the repeat check watch the steps before an experiment, and lets bad data explain a sign first."""

    def __init__(
        self,
        barrier: Barrier,
        signs: SignWatch,
        stretches: StretchWatch,
        race: Race,
        check: RepeatCheck,
        feed: Feed,
        defer: Callable[[Fault], None],
        progress: Progress,
    ) -> None:
        self._barrier = barrier
        self._signs = signs
        self._stretches = stretches
        self._race = race
        self._check = check
        self._feed = feed
        self._defer = defer
        self._progress = progress

    def before_step(self) -> None:
        if self._signs.may_race_soon:
            self._check.request(self._progress.index)
            self._check.watch_data(self._feed)
        elif self._stretches.is_open:
            self._check.request(self._progress.index)

    def sampling(self) -> AbstractContextManager[None]:
        """Put this around the user's code in each real step."""
        return self._signs.sampling()

    def after_commit(self, result: StepResult, alarm: Alarm | None, *, is_alarm_held: bool) -> Alarm | None:
        """Take in an accepted step. Returns its alarm, unless a stretch of bad data explains that."""
        stretches = self._stretches
        is_urgent = alarm is not None and alarm.kind is Kind.DIVERGENCE and stretches.is_open
        fault = None
        if stretches.is_due or is_urgent:
            untrained_loss = self._signs.untrained_loss
            fault = self._barrier.together(STRETCHES, stretches.look, untrained_loss, is_urgent=is_urgent)
        is_taken_up = alarm is not None or is_alarm_held or fault is not None or stretches.is_open
        self._signs.after_commit(result, may_raise=not is_taken_up)
        if fault is None:
            return alarm
        self._defer(fault)
        return None if is_urgent and fault.evidence.comparison is not None else alarm

    def examine(self, fault: Fault) -> Fault:
        """Run the race that a sign of damage calls for."""
        return self._race.after_sign(fault)

    def take_over_from_winner(self) -> bool:
        return self._race.take_over_from_winner()
