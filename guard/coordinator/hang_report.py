"""Words a hang for the person on call: who waits at which line, the likely cause, and what to do."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from guard.records import Activity, Incident, Kind, Motion, Pulse, Wait, Worker
from guard.text.messages import labelled
from guard.wire.codec import clip

_GROUPS_SHOWN = 6
_RANGES_SHOWN = 8
_STACKS_SHOWN = 2
_STACK_CHARACTERS = 2000
_SITE_CHARACTERS = 200
_MESSAGE_CHARACTERS = 7500  # which leaves room for the reason of a halt
_WAITING_IN = {
    Wait.BACKWARD: "in the backward pass",
    Wait.COLLECTIVE: "in a collective",
    Wait.WRAPPER: "in a collective of the DDP or FSDP wrapper",
    Wait.GUARD: "in the guard's check of the step",
    Wait.DEVICE: "waiting for the GPU",
    Wait.LOADER: "in the data loader",
    Wait.SAVE: "saving a checkpoint",
}
_TRAINING = (Wait.BACKWARD, Wait.GUARD, Wait.DEVICE)
_ON_OTHER_RANKS = (Wait.BACKWARD, Wait.COLLECTIVE, Wait.WRAPPER, Wait.GUARD)


class Sighting(NamedTuple):
    """A rank, and its last heartbeat."""

    worker: Worker
    pulse: Pulse


class Explanation(NamedTuple):
    """The likely cause of a hang, and what to do about it."""

    cause: str
    advice: str


_SILENCE = Explanation(
    "Unknown: the process may be dead or frozen, or its host may have lost power or its network.",
    "Check whether that process still runs, and whether `dmesg` on its host shows a kill for lack of memory. "
    "If the host has failed, start the job again without it.",
)
_SLOW_START = Explanation(
    "A rank is blocked on storage, a download, a lock or its GPU, and the others wait for it.",
    "See where rank {rank} is, on {host}. If this much time is normal there, raise `hang_timeout`.",
)
_LOST_TOUCH = Explanation(
    "A host or its network has failed.", "Check the hosts of those ranks, then start the job again."
)
_SPINNING = Explanation(
    "A native library spins on a lock or a device. It may also be one very long computation.",
    "`py-spy dump --native --pid {pid}` on {host} shows which. Raise `hang_timeout` if it is a computation.",
)
_SLOW_SAVE = Explanation(
    "The storage that takes the checkpoint is very slow, or does not answer.",
    "Check that storage from {host}. Ending the job now may leave the checkpoint half written.",
)
_WRAPPER_ALONE = Explanation(
    "Only some ranks call the wrapped model, and its forward pass is a collective. "
    "They evaluate alone or have more batches, or the others are in a collective that these have left out.",
    "Evaluate on all ranks, or under DDP call `model.module`. "
    "Give every rank the same number of batches, and the same collectives.",
)
_LEFT_THE_LOOP = Explanation(
    "Some ranks are in a collective that the others have not called, and those are in a further step. "
    "Only some ranks call it, or they have left the training loop: "
    "they have different numbers of batches, or only some have decided to stop.",
    "Call it on every rank. Give every rank the same number of batches, and broadcast any decision to stop.",
)
_OTHER_COLLECTIVES = Explanation(
    "The ranks call different collectives, so each waits for the others.",
    "Look above these lines for a branch that not all ranks take.",
)
_LOADER = Explanation(
    "Storage does not answer, or a worker of the data loader is stuck.",
    "Check the data's storage, and the loader's worker processes on {host}.",
)
_DEVICE = Explanation(
    "The GPU does not finish its work: a kernel is stuck, or the GPU has failed.",
    "Look for an Xid in `dmesg` and `nvidia-smi` on {host}.",
)
_ALL_WAIT = Explanation(
    "A GPU or a network link has stalled, or the ranks' collectives do not match.",
    "Look for an Xid in each host's `dmesg`. NCCL_DEBUG=INFO shows the links, "
    "and TORCH_DISTRIBUTED_DEBUG=DETAIL checks that collectives match.",
)
_OWN_CODE = Explanation(
    "That line is blocked on storage, a lock or a server, or is in an endless loop.",
    "See the stack below. If this much time is normal there, raise `hang_timeout`.",
)


@dataclass(frozen=True)
class Hang:
    """What the heartbeats show of a job that has stopped."""

    step: int
    problem: str
    """A clause for the headline."""
    heard: Sequence[Sighting]
    """The ranks that still send heartbeats."""
    culprit: Sighting | None = None
    """The heard rank that the others wait for, if one stands out."""
    silent_rank: int | None = None
    silent_host: str | None = None
    has_lost_touch: bool = False
    last_heartbeat: Sighting | None = None
    """That of the silent rank, if it ever sent one."""
    is_at_start: bool = False
    """No rank has made an update yet."""

    @property
    def is_certain(self) -> bool:
        """False if a rank may be at work after all. Such a job is told, and never ended."""
        return self.silent_rank is not None or not self._perhaps_at_work()

    def incident(self, *, is_left_running: bool) -> Incident:
        """Return the incident. It names a rank and its host only if they are to blame."""
        groups = _grouped(self.heard, first=self.culprit)
        explanation = self._explain()
        subject = self._subject()
        advice = explanation.advice
        if subject:
            advice = advice.format(host=subject.host, pid=subject.pid, rank=subject.rank)
        lines = {
            "Where": "\n".join(_places(groups)),
            "Evidence": self._evidence(),
            "Likely cause": explanation.cause,
            "Action": "The guard has not ended the job." if is_left_running else "",
            "Next": advice,
        }
        headline = f"The job {'hangs' if self.is_certain else 'may be hung'}: {self.problem}."
        shown = [] if self.silent_rank is not None else groups[: 1 if self.culprit else _STACKS_SHOWN]
        stacks = [_stack_of(group[0]) for group in shown if group[0].pulse.stack]
        message = clip("\n".join([labelled(headline, lines), *stacks]), _MESSAGE_CHARACTERS)
        incident = Incident(step=self.step, kind=Kind.HANG, message=message)
        if self.culprit is None:
            return incident.replace(rank=self.silent_rank, host=self.silent_host)
        worker, pulse = self.culprit
        host = worker.host if self.is_certain else None  # which is a strike against it
        return incident.replace(rank=worker.rank, host=host, source=pulse.site or None)

    def _perhaps_at_work(self) -> list[Sighting]:
        if self.is_at_start:  # a start may wait long for what lies outside the job
            return [rank for rank in self.heard if rank.pulse.wait not in _ON_OTHER_RANKS]
        return [
            rank
            for rank in self.heard
            if rank.pulse.motion is Motion.SPINNING or rank.pulse.wait is Wait.SAVE
        ]

    def _subject(self) -> Worker | None:
        """Return the rank to look at first."""
        candidates = self._perhaps_at_work() or ([self.culprit] if self.culprit else self.heard)
        return candidates[0].worker if candidates else None

    def _evidence(self) -> str:
        by_motion = defaultdict(list)
        for worker, pulse in self.heard:
            by_motion[pulse.motion].append(worker.rank)
        wording = {
            Motion.SPINNING: "using the CPU inside one native call that does not return",
            Motion.ON_DEVICE: "waiting for work that the GPU has not finished",
            Motion.IDLE: "idle, with almost no CPU use or I/O",
            Motion.WORKING: "using the CPU, but not finishing a step",
        }
        sentences = []
        if self.last_heartbeat:
            worker, pulse = self.last_heartbeat
            sentences.append(
                f"Rank {worker.rank} (process {worker.pid}) was last heard at step {pulse.step}."
            )
        for motion, words in wording.items():
            numbers = by_motion[motion]
            if numbers:
                verb = "is" if len(numbers) == 1 else "are"
                sentences.append(f"{_ranks(numbers).capitalize()} {verb} {words}.")
        return " ".join(sentences)

    def _explain(self) -> Explanation:
        if self.silent_rank is not None:
            return _SILENCE
        if self.is_at_start:
            return self._explain_start()
        if not self.is_certain:
            return _SLOW_SAVE if self._perhaps_at_work()[0].pulse.wait is Wait.SAVE else _SPINNING
        if self.has_lost_touch:
            return _LOST_TOUCH
        if self.culprit:
            return _explain_one(self.culprit.pulse)
        pulses = [rank.pulse for rank in self.heard]
        if not is_deadlock(pulses):
            return _ALL_WAIT if len(pulses) > 1 and all(map(is_waiting, pulses)) else _explain_one(pulses[0])
        waits = {pulse.wait for pulse in pulses}
        if Wait.WRAPPER in waits:
            return _WRAPPER_ALONE
        is_training = any(pulse.wait in _TRAINING or pulse.wait is None for pulse in pulses)
        return _LEFT_THE_LOOP if is_training else _OTHER_COLLECTIVES

    def _explain_start(self) -> Explanation:
        if not self.is_certain:
            return _SLOW_START
        places = {(rank.pulse.site, rank.pulse.wait) for rank in self.heard}
        return _OTHER_COLLECTIVES if len(places) > 1 else _ALL_WAIT


def hang_at_start(still: Sequence[Sighting]) -> Hang | None:
    """Return the hang of ranks that all stand still before the first update, if any waits for another."""
    waiting = [rank.worker.rank for rank in still if rank.pulse.wait in _ON_OTHER_RANKS]
    if not waiting:
        return None
    seconds = min(rank.pulse.still_seconds for rank in still)
    elsewhere = [rank.worker.rank for rank in still if rank.pulse.wait not in _ON_OTHER_RANKS]
    problem = f"before the first update, all ranks have been waiting for {seconds:.0f} s"
    if elsewhere:
        problem = f"before the first update, {_ranks(elsewhere)} showed no sign of work for {seconds:.0f} s"
    return Hang(0, problem, still, is_at_start=True)


def is_waiting(pulse: Pulse) -> bool:
    """Return whether the rank is seen to wait for other ranks, or for a GPU that may be waiting for them."""
    return pulse.motion is Motion.ON_DEVICE or (pulse.motion is Motion.IDLE and pulse.wait in _ON_OTHER_RANKS)


def is_deadlock(pulses: Collection[Pulse]) -> bool:
    """Return whether all ranks wait, and some in a collective of the script's that others have not called."""
    if not all(map(is_waiting, pulses)) or any(pulse.device_behind for pulse in pulses):
        return False
    is_in_own_collective = any(pulse.wait is Wait.COLLECTIVE for pulse in pulses)
    return is_in_own_collective and len({(pulse.site, pulse.wait) for pulse in pulses}) > 1


def _explain_one(pulse: Pulse) -> Explanation:
    if pulse.activity is Activity.FETCHING or pulse.wait is Wait.LOADER:
        return _LOADER
    if pulse.device_behind or pulse.motion is Motion.ON_DEVICE:
        return _DEVICE
    return _OTHER_COLLECTIVES if pulse.wait is Wait.COLLECTIVE else _OWN_CODE


def _grouped(ranks: Sequence[Sighting], first: Sighting | None) -> list[list[Sighting]]:
    """Group the ranks by place. The smallest groups come first, since the odd ones out matter most."""
    by_place = defaultdict(list)
    for rank in sorted(ranks, key=lambda rank: (rank != first, rank.worker.rank)):
        by_place[rank.pulse.step, rank.pulse.site, _doing(rank.pulse)].append(rank)
    return sorted(by_place.values(), key=lambda group: (group[0] != first, len(group)))


def _places(groups: Sequence[Sequence[Sighting]]) -> list[str]:
    lines = []
    for group in groups[:_GROUPS_SHOWN]:
        pulse = group[0].pulse
        who = _ranks([rank.worker.rank for rank in group])
        site = f" at {clip(pulse.site, _SITE_CHARACTERS)}" if pulse.site else ""
        lines.append(", ".join(filter(None, [who + site, f"step {pulse.step}", _doing(pulse)])))
        if pulse.code:
            lines.append(f"  {clip(pulse.code, _SITE_CHARACTERS)}")
    others = [rank.worker.rank for group in groups[_GROUPS_SHOWN:] for rank in group]
    if others:
        lines.append(f"{_ranks(others)} at other lines")
    return lines


def _doing(pulse: Pulse) -> str:
    if pulse.wait:
        return _WAITING_IN[pulse.wait]
    if pulse.motion is Motion.ON_DEVICE:
        return _WAITING_IN[Wait.DEVICE]
    return _WAITING_IN[Wait.LOADER] if pulse.activity is Activity.FETCHING else ""


def _stack_of(rank: Sighting) -> str:
    return f"Stack of rank {rank.worker.rank}:\n{clip(rank.pulse.stack, _STACK_CHARACTERS).rstrip()}"


def _ranks(numbers: Collection[int]) -> str:
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {listed(numbers)}"


def listed(numbers: Collection[int]) -> str:
    """Return numbers as ranges, such as `0-6, 8`."""
    ranges: list[list[int]] = []
    for number in sorted(numbers):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in ranges]
    more = f" and more, {len(numbers)} in all" if len(words) > _RANGES_SHOWN else ""
    return ", ".join(words[:_RANGES_SHOWN]) + more
