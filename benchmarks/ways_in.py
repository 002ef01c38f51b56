"""What the guard costs through each way in, on jobs of four shapes, beside the same job with no guard.

The two processes share a core, so the figures are CPU time. The first tenth of the steps counts as the start.
Under `guard run` they are those of the worker, without Ray's own processes.

Usage: python benchmarks/ways_in.py [--ways NAME ...] [--shapes NAME ...] [--keras-python PATH]
"""

import argparse
import json
import statistics
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from processes import GUARD, Command, Usage, side_by_side

JOB = Path(__file__).with_name("sized_job.py").resolve()
KERAS_PYTHON = Path(__file__).resolve().parents[1] / ".tools/stacks/keras/bin/python"


class Shape(NamedTuple):
    layers: int
    """Each has two tensors."""
    width: int
    batch: int
    steps: int

    @property
    def arguments(self) -> list[str]:
        return [f"--{name}={value}" for name, value in self._asdict().items()]


SHAPES = {
    "short-steps": Shape(layers=25, width=32, batch=32, steps=3000),
    "many-tensors": Shape(layers=2500, width=8, batch=32, steps=130),
    "8M-weights": Shape(layers=25, width=592, batch=32, steps=300),
    "long-steps": Shape(layers=25, width=592, batch=1536, steps=130),
}


class Way(NamedTuple):
    plain_loop: str
    guarded_loop: str
    command: str | None
    """The guard's command that goes before the script."""


WAYS = {
    "exec": Way("by_hand", "by_hand", "exec"),
    "watch": Way("by_hand", "watched", None),
    "huggingface": Way("huggingface", "huggingface", "exec"),
    "lightning": Way("lightning", "lightning", "exec"),
    "keras": Way("keras", "keras", "exec"),
    "run": Way("by_hand", "watched", "run"),
}


class Cost(NamedTuple):
    step: float
    rest: float
    """The start and the end."""
    megabytes: float
    intervals: list[float]


def cost_of(usage: Usage) -> Cost:
    line = next(line for line in usage.output.splitlines() if '{"ticks"' in line)
    report = json.loads(line[line.index("{") :])
    intervals = [after - before for before, after in pairwise(report["ticks"])]
    step = statistics.fmean(intervals[len(intervals) // 10 :])
    return Cost(step, usage.seconds - step * len(report["ticks"]), report["megabytes"], intervals)


def measure(way: Way, arguments: list[str], python: str, fault: list[str]) -> tuple[Cost, Cost]:
    plain = [python, JOB, way.plain_loop, *arguments]
    before: dict[str | None, Command] = {
        None: [python],
        "exec": [*GUARD, "exec", "--", python],
        "run": [*GUARD, "run", "--workers=1"],
    }
    guarded = [*before[way.command], JOB, way.guarded_loop, *arguments, *fault]
    with tempfile.TemporaryDirectory() as folder:
        without, within = side_by_side([plain, guarded], Path(folder))
    return cost_of(without), cost_of(within)


def healthy_row(name: str, shape: str, python: str) -> str:
    plain, guarded = measure(WAYS[name], SHAPES[shape].arguments, python, fault=[])
    rest = "" if name == "run" else f"{guarded.rest - plain.rest:+.1f} s"
    return (
        f"| {name} | {shape} | {1e3 * plain.step:.1f} ms | {guarded.step / plain.step:.3f} | {rest} "
        f"| {plain.megabytes:.0f} MB | {guarded.megabytes / plain.megabytes:.2f} |"
    )


def skip_line(name: str) -> str:
    shape = SHAPES["many-tensors"]._replace(steps=20)
    plain, guarded = measure(WAYS[name], shape.arguments, sys.executable, fault=["--bad-step=15"])
    steps = max(guarded.intervals[10:]) / plain.step
    return f"One skip with {2 * shape.layers:,} tensors, through {name}: {steps:.0f} plain steps"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=list(WAYS))
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--keras-python", default=str(KERAS_PYTHON))
    options = parser.parse_args()
    print("| Way in | Job | Plain step | Guarded ÷ plain | Start and end | Plain peak | Guarded ÷ plain |")
    print("|---" * 7 + "|")
    for name in options.ways:
        python = options.keras_python if name == "keras" else sys.executable
        for shape in options.shapes:
            print(healthy_row(name, shape, python), flush=True)
    for name in ("exec", "watch"):
        if name in options.ways:
            print(skip_line(name), flush=True)


if __name__ == "__main__":
    main()
