"""Reads the ranks' heartbeats: who is hung, who merely waits, and who is slow."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from guard.coordinator.hang_report import Hang, Sighting, is_deadlock, is_waiting, listed
from guard.records import Activity, Incident, Kind, Pulse, Wait, Worker
from guard.text.messages import NO_ACTION, compose

_ORDER_IN_A_STEP = {Activity.FETCHING: 0, Activity.STEPPING: 1, Activity.AGREEING: 2}
_STUCK_IN = {Activity.FETCHING: "its data loader", Activity.STEPPING: "the step"}

_STRAGGLER_RATIO = 1.5
_STRAGGLER_MARGIN = 0.02  # seconds per step; smaller gaps are the scheduler's noise
_STRAGGLER_STEPS = 20
_STRAGGLER_SECONDS = 5.0


class UptimeClock:
    """Counts only the time in which the coordinator could have heard a heartbeat."""

    LONGEST_TICK = 1.0

    def __init__(self, monotonic: Callable[[], float]) -> None:
        self._monotonic = monotonic
        self._last = monotonic()
        self._awake = 0.0

    def now(self) -> float:
        previous = self._last
        self._last = self._monotonic()
        self._awake += min(self._last - previous, self.LONGEST_TICK)
        return self._awake


@dataclass(slots=True)
class Rank:
    """One rank's last heartbeat."""

    worker: Worker
    pulse: Pulse
    heard: float
    since: float
    """When it reached the place where it is."""
    carrier: int | None = None
    """The rank that brought the heartbeat, if another did."""


class Liveness:
    """The ranks of one attempt. All times are on the `UptimeClock`."""

    def __init__(self, world_size: int, hang_timeout: float, now: float) -> None:
        self.ranks: dict[int, Rank] = {}
        self.closed: set[int] = set()
        self._world_size = world_size
        self._timeout = hang_timeout
        self._began = now
        self._excused = now
        self.stepped = -math.inf
        """When a rank is last known to have finished a step."""
        self.first_caller: int | None = None
        """The lowest rank that called the coordinator itself, at the last look for a hang."""
        self._slow: dict[int, tuple[float, int]] = {}

    def hear(self, worker: Worker, pulse: Pulse, now: float, carrier: int | None = None) -> None:
        before = self.ranks.get(worker.rank)
        if before and _place(before.pulse) == _place(pulse):
            since = before.since
            if now - pulse.seconds > before.heard:  # it gets on with long work, which others may wait for
                self._excused = now
        else:
            since = max(now - pulse.seconds, before.heard if before else self._began)
        if before and pulse.steps_done != before.pulse.steps_done:
            self.stepped = max(self.stepped, since)  # not now: the news may have been long on its way
        self.ranks[worker.rank] = Rank(worker, pulse, now, since, carrier)
        self.closed.discard(worker.rank)

    def close(self, rank: int) -> None:
        self.ranks.pop(rank, None)
        self.closed.add(rank)

    def live(self, now: float) -> list[Rank]:
        patience = min(self._timeout, 60.0)
        return [rank for rank in self.ranks.values() if now - rank.heard <= patience]

    def find_hang(self, now: float) -> Hang | None:
        ranks = list(self.ranks.values())
        if self.closed:  # the job is ending, and the others may wait for that rank
            return None
        # Half the timeout is several heartbeats: a rank that froze at an excusable task soon excuses nobody.
        beating = [rank for rank in ranks if now - rank.heard <= self._timeout / 2]
        self.first_caller = min((rank.worker.rank for rank in beating if rank.carrier is None), default=None)
        if len(beating) == self._world_size and all(self._waits_in_vain(rank.pulse) for rank in beating):
            return self._find_stuck(beating, now) or _standstill(beating)
        is_one_silent = len(beating) < self._world_size
        if any(_is_excused(rank.pulse, is_one_silent=is_one_silent) for rank in beating):
            self._excused = now
            return None
        if now - self.stepped <= self._timeout / 2:  # a silent rank that keeps up is only cut off from us
            return None
        if len(beating) == self._world_size:
            return self._find_stuck(ranks, now)
        # The job made steps after these fell silent, so their silence says nothing about who stopped it.
        everyone = set(range(self._world_size))
        cut_off = {number for number in everyone if self._heard(number) < self.stepped - self._timeout / 2}
        if len(beating) + len(cut_off) < self._world_size:
            return self._find_silent(everyone - cut_off, beating, now)
        return self._find_stuck_among_some(beating, cut_off, now)

    def _waits_in_vain(self, pulse: Pulse) -> bool:
        """If every rank does, nobody is left to end the wait. That holds in the loop's body too."""
        is_training = pulse.activity in _ORDER_IN_A_STEP or pulse.activity is Activity.USER_CODE
        is_held_up = pulse.compiling or pulse.debugging
        return is_training and not is_held_up and is_waiting(pulse) and pulse.still_seconds > self._timeout

    def _heard(self, number: int) -> float:
        return self.ranks[number].heard if number in self.ranks else -math.inf

    def _find_stuck_among_some(self, beating: list[Rank], cut_off: set[int], now: float) -> Hang | None:
        """A rank in its step may be waiting for an unheard one, so only one in its loader is blamed."""
        found = self._find_stuck(beating, now)
        if found and found.culprit and found.culprit.pulse.activity is Activity.FETCHING:
            return found
        waited = min(rank.heard for rank in beating) - max(self._excused, *(rank.since for rank in beating))
        if waited <= self._timeout or any(rank.pulse.activity not in _ORDER_IN_A_STEP for rank in beating):
            return None
        problem = (
            f"no step has finished for {waited:.0f} s. Which rank hangs is unknown, because these ranks "
            f"had lost touch with the coordinator before: {listed(cut_off)}"
        )
        step = min(rank.pulse.step for rank in beating)
        return Hang(step, problem, _sightings(beating), has_lost_touch=True)

    def _find_silent(self, numbers: set[int], beating: list[Rank], now: float) -> Hang | None:
        number = min(sorted(numbers), key=self._heard)
        carrier = self.ranks[number].carrier if number in self.ranks else None
        if carrier is not None and self._heard(carrier) - self._heard(number) <= self._timeout / 2:
            # A rank falls silent with its carrier, and was perhaps not in that one's last call.
            number = carrier
        silence = now - max(self._heard(number), self._began)
        if silence <= self._timeout:
            return None
        silent = self.ranks.get(number)
        host = silent.worker.host if silent else None
        who = f"rank {number} on {host}" if host else f"rank {number}"
        problem = f"{who} has sent no heartbeat for {silence:.0f} s"
        carried = [other for other, rank in self.ranks.items() if rank.carrier == number]
        if carried:
            problem += (
                f". It relays the heartbeats of these ranks, so their state is unknown: {listed(carried)}"
            )
        # It may have made many steps after its last heartbeat. Those that wait show where the job stopped.
        latest = max((rank.pulse.step for rank in self.ranks.values()), default=0)
        step = min((rank.pulse.step for rank in beating), default=latest)
        last = Sighting(silent.worker, silent.pulse) if silent else None
        heard = _sightings(beating)
        return Hang(step, problem, heard, silent_rank=number, silent_host=host, last_heartbeat=last)

    def _find_stuck(self, ranks: list[Rank], now: float) -> Hang | None:
        in_step = sorted((rank for rank in ranks if rank.pulse.activity in _ORDER_IN_A_STEP), key=_progress)
        last = [rank for rank in in_step if _progress(rank) == _progress(in_step[0])]
        if not last:
            return None
        culprit = min(last, key=lambda rank: rank.worker.rank)
        others = (rank for rank in ranks if rank.pulse.activity not in _ORDER_IN_A_STEP)
        if any(rank.pulse.collectives <= culprit.pulse.collectives for rank in others):
            self._excused = now  # it may be waiting for a rank that is starting, saving or recovering
        if not all(self._is_stuck(rank) for rank in last):
            return None
        worker = culprit.worker
        pulse = culprit.pulse
        if is_deadlock([rank.pulse for rank in ranks]):  # the script is at fault, and no rank or host
            return Hang(pulse.step, _wait_for_each_other(pulse.seconds), _sightings(ranks))
        stuck = f"{_held_up_at(pulse)} for {pulse.seconds:.0f} s"
        if 1 < len(last) == self._world_size:
            return Hang(pulse.step, f"each of its {len(last)} ranks has been {stuck}", _sightings(ranks))
        problem = f"rank {worker.rank} on {worker.host} has been {stuck}"
        if len(last) > 1:
            problem += f", and is one of {len(last)} ranks that are equally far behind"
        return Hang(pulse.step, problem, _sightings(ranks), culprit=Sighting(worker, pulse))

    def _is_stuck(self, rank: Rank) -> bool:
        seconds = min(rank.pulse.seconds, rank.heard - max(rank.since, self._excused))
        return rank.pulse.activity in _STUCK_IN and seconds > self._timeout

    def find_stragglers(self, now: float) -> list[Incident]:
        """Find the ranks that have been slower than the typical one at every look, for a good while."""
        timed = [rank for rank in self.live(now) if 0 < rank.pulse.own_seconds < math.inf]
        if len(timed) < 2:
            return []
        typical = statistics.median_low(rank.pulse.own_seconds for rank in timed)
        bar = max(typical * _STRAGGLER_RATIO, typical + _STRAGGLER_MARGIN)
        self._slow = {
            rank.worker.rank: self._slow.get(rank.worker.rank, (now, rank.pulse.steps_done))
            for rank in timed
            if rank.pulse.own_seconds > bar
        }
        found = []
        for number, (since, steps_then) in self._slow.items():
            rank = self.ranks[number]
            if now - since >= _STRAGGLER_SECONDS and rank.pulse.steps_done - steps_then >= _STRAGGLER_STEPS:
                own = rank.pulse.own_seconds
                host = rank.worker.host
                message = compose(
                    f"Rank {number} on {host} is a straggler, and holds the others up",
                    evidence=f"it takes {own:.3g} s a step, and the typical rank takes {typical:.3g} s",
                    action=NO_ACTION,
                    advice=[
                        "check that host for a throttled GPU, slow data loading, or another job",
                        "also look for work that only this rank does",
                    ],
                )
                found.append(
                    Incident(
                        step=rank.pulse.step, kind=Kind.STRAGGLER, message=message, rank=number, host=host
                    )
                )
        return found


def _is_excused(pulse: Pulse, *, is_one_silent: bool) -> bool:
    """Return whether the rank is at something that may take any time, for which the others may wait."""
    may_wait_for_the_silent = is_one_silent and is_waiting(pulse)
    is_at_its_own_work = pulse.activity is Activity.USER_CODE and not may_wait_for_the_silent
    return pulse.compiling or pulse.debugging or is_at_its_own_work


def _held_up_at(pulse: Pulse) -> str:
    """Word what a rank does. The stack tells best, as an unedited script's step is its whole loop body."""
    if pulse.wait is Wait.SAVE:
        return "saving a checkpoint"
    if pulse.wait is Wait.LOADER or pulse.activity is Activity.FETCHING:
        return f"stuck in {_STUCK_IN[Activity.FETCHING]}"
    if pulse.wait is None and pulse.still_seconds > pulse.seconds / 2:
        return "at one line"
    return f"stuck in {_STUCK_IN[pulse.activity]}"


def _standstill(ranks: list[Rank]) -> Hang:
    """Describe a job whose ranks all wait. Only one whose GPU is behind the others' is to blame."""
    sightings = _sightings(ranks)
    seconds = min(rank.pulse.still_seconds for rank in ranks)
    step = min(rank.pulse.step for rank in ranks)
    behind = [rank for rank in sightings if rank.pulse.device_behind or len(ranks) == 1]
    if len(behind) != 1:
        return Hang(step, _wait_for_each_other(seconds), sightings)
    worker = behind[0].worker
    problem = f"rank {worker.rank} on {worker.host} has been stuck at one line for {seconds:.0f} s"
    return Hang(step, problem, sightings, culprit=behind[0])


def _wait_for_each_other(seconds: float) -> str:
    return f"all ranks have been waiting for {seconds:.0f} s"


def _sightings(ranks: Iterable[Rank]) -> list[Sighting]:
    return [Sighting(rank.worker, rank.pulse) for rank in ranks]


def _place(pulse: Pulse) -> tuple[object, ...]:
    return pulse.steps_done, pulse.step, pulse.activity, pulse.collectives


def _progress(rank: Rank) -> tuple[int, ...]:
    pulse = rank.pulse
    return pulse.step, _ORDER_IN_A_STEP[pulse.activity], pulse.collectives, not pulse.device_behind
