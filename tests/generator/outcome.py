"""What one run of a program left behind."""

import json
import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

_SCORED_STEPS = 20


@dataclass
class Call:
    """One execution of the step's code. Weights are given by their checksum."""

    name: str
    step: int
    begin: int
    updating: int | None = None
    updated: int | None = None
    rates: list[float] = field(default_factory=list)
    """What the real optimizers were called with."""
    loss: float = math.nan
    end: int | None = None


@dataclass
class Mark:
    """A start of the process, or the weights after a write that no rollback may cross."""

    weights: int | None


class TakeOver(NamedTuple):
    """The guard's report that a training goes on from the winner of a race."""

    step: int
    rate_factor: float


@dataclass
class Outcome:
    """The exit code is None if the run did not end."""

    folder: Path
    is_port: bool
    code: int | None
    files: dict[str, str]
    incidents: list[dict]

    @cached_property
    def printed(self) -> list[str]:
        return (self.folder / "stdout").read_text().splitlines()

    @property
    def last_error(self) -> str:
        lines = (self.folder / "stderr").read_text().splitlines()
        errors = [line for line in lines if "Error" in line] or lines or [""]
        return errors[-1][:300]

    @cached_property
    def finishes(self) -> dict[str, dict]:
        """Rank 0's last record of each training that reached its end."""
        return {event["name"]: event for event in self._events(0) if event["event"] == "finish"}

    @cached_property
    def values(self) -> dict[str, str]:
        """The fingerprint of each final tensor and number, under its training's name and its rank."""
        values = {}
        for rank in range(len(list(self.folder.glob("trace-*")))):
            last = {event["name"]: event for event in self._events(rank) if event["event"] == "finish"}
            for name, event in last.items():
                values |= {f"{name}/rank{rank}{path}": text for path, text in event["values"].items()}
        return values

    @cached_property
    def history(self) -> list[Call | Mark]:
        """The steps that rank 0's loop accepted, in order, without the guard's replays and trials."""
        history = []
        calls = []
        writes = []
        previous = None
        for event in self._events(0):
            match event["event"]:
                case "start":
                    history += [*writes, Mark(None)]
                    writes = []
                    calls = []
                case "wrote":
                    writes.append(Mark(event["weights"]))
                case "begin":
                    history += writes
                    writes = []
                    calls.append(Call(event["name"], event["step"], event["weights"]))
                case "updating" | "updated":
                    setattr(calls[-1], event["event"], event["weights"])
                case "rate" if calls and calls[-1].updated is None:
                    calls[-1].rates.append(event["rate"])
                case "end":
                    previous = _accepted(calls, event["step"], previous)
                    previous.loss = event["loss"]
                    previous.end = event["weights"]
                    history += [previous, *writes]
                    writes = []
                    calls = []
        return history

    @cached_property
    def steps(self) -> list[Call]:
        return [entry for entry in self.history if isinstance(entry, Call)]

    def score(self, name: str) -> float:
        """The mean loss of a training's last steps, or infinity if that training was lost."""
        if name not in self.finishes or not self.finishes[name]["is_finite"]:
            return math.inf
        standing = []
        for call in self.steps:
            if call.name == name:
                while standing and standing[-1].step >= call.step:  # a rollback has taken it back
                    standing.pop()
                standing.append(call)
        finite = [call.loss for call in standing[-_SCORED_STEPS:] if math.isfinite(call.loss)]
        return fmean(finite) if finite else math.inf

    def loss_from(self, name: str, step: int) -> float:
        """The mean loss of a training's next steps from this one on, or infinity if it has none."""
        losses = [call.loss for call in self.steps if call.name == name and call.step >= step]
        mean = fmean(losses[:_SCORED_STEPS]) if losses else math.inf
        return mean if math.isfinite(mean) else math.inf

    def with_action(self, action: str) -> list[dict]:
        return [incident for incident in self.incidents if action in incident["actions"]]

    @property
    def take_overs(self) -> list[TakeOver]:
        found = []
        for incident in self.with_action("lower_lr"):
            message = incident["message"]
            if "took the state of the best trial" in message or "The best trial has redone them" in message:
                factor = re.search(r"learning rate to (\S+) times", message)[1]
                found.append(TakeOver(incident["step"], float(factor)))
        return found

    @property
    def actions(self) -> list[tuple[int, str, str]]:
        return [(each["step"], each["kind"], action) for each in self.incidents for action in each["actions"]]

    def _events(self, rank: int) -> list[dict]:
        path = self.folder / f"trace-{rank}.jsonl"
        if not path.exists():
            return []
        written, _, _ = path.read_bytes().partition(b"\0")
        return [json.loads(line) for line in written.splitlines()]


def _accepted(calls: list[Call], step: int, previous: Call | None) -> Call:
    """Experiments follow a step that goes forward, and trials precede the first step after a rollback.

    The laps of a race precede a step too, and they begin with earlier ones.
    """
    candidates = [call for call in calls if call.step == step and call.name == calls[-1].name]
    went_back = previous is not None and previous.name == calls[-1].name and step <= previous.step
    if went_back:
        return candidates[-1]
    has_raced = any(call.step < step for call in calls[: calls.index(candidates[0])])
    return candidates[-1] if has_raced else candidates[0]
