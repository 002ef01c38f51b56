"""Scores the guard beside other projects' published rules, on a folder of loss curves.

The folder holds one log per run, in any format that `guard replay` reads, and an `index.csv` with the columns
`name`, `verdict`, `onset_step` and `logging_interval`. The verdicts `healthy` and `recovered_spike` mean that
no alarm is wanted; any other marks a lost run, which is caught if its first alarm falls from 20 points before
the onset to 100 after it. Each rule is written here from its description, with its default settings.

Usage: python benchmarks/curves.py FOLDER
"""

import csv
import math
import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from guard.config import GuardConfig
from guard.detectors import Sample
from guard.replay import Log, read_log, replay

EARLIEST_CATCH, LATEST_CATCH = -20, 100


def training_guard(log: Log) -> Iterator[int]:
    """Rollbacks and halts."""
    return (finding.incident.step for finding in replay(log, GuardConfig()) if finding.changes_course)


def non_finite_loss(log: Log) -> Iterator[int]:
    """Lightning's `EarlyStopping(check_finite=True)`, watching the training loss."""
    return (sample.step for sample in samples_of(log) if not math.isfinite(sample.loss))


def megatron(log: Log) -> Iterator[int]:
    """A loss that is not finite, or ten times the largest of the first 100."""
    largest = 0.0
    for count, sample in enumerate(samples_of(log)):
        if not math.isfinite(sample.loss) or (count >= 100 and abs(sample.loss) >= 10 * largest > 0):
            yield sample.step
        elif count < 100:
            largest = max(largest, abs(sample.loss))


def olmo_core(log: Log) -> Iterator[int]:
    """`SkipStepOptimizer`: a loss or gradient norm six deviations above the mean of the last 128."""
    losses: deque[float] = deque(maxlen=128)
    norms: deque[float] = deque(maxlen=128)
    for sample in samples_of(log):
        for window, value in ((losses, sample.loss), (norms, sample.grad_norm)):
            if value is None:
                continue
            if len(window) >= 64 and not value - (mean := sum(window) / len(window)) <= 6 * deviation(
                window, mean
            ):
                yield sample.step
            window.append(value)


def zclip(log: Log) -> Iterator[int]:
    """A gradient norm 2.5 deviations above its moving average, after 25 steps. Only the first is given."""
    samples = [sample for sample in samples_of(log) if sample.grad_norm is not None]
    norms = [sample.grad_norm for sample in samples]
    if len(norms) <= 25:
        return
    mean, variance = statistics.fmean(norms[:25]), statistics.pvariance(norms[:25])
    for sample, norm in zip(samples[25:], norms[25:], strict=True):
        if norm - mean > 2.5 * (math.sqrt(variance) + 1e-6):
            yield sample.step
            return
        mean = 0.97 * mean + 0.03 * norm
        variance = 0.97 * variance + 0.03 * (norm - mean) ** 2


def deviation(values: Sequence[float], mean: float) -> float:
    return math.sqrt(sum((value - mean) * (value - mean) for value in values) / (len(values) - 1))


def samples_of(log: Log) -> list[Sample]:
    return [sample for stretch in log.stretches for sample in stretch.samples]


@dataclass
class Score:
    name: str
    response: str
    rule: Callable[[Log], Iterator[int]]
    needs_gradients: bool = False
    false_alarms: list[bool] = field(default_factory=list)
    delays: list[float | None] = field(default_factory=list)

    def add(self, log: Log, label: dict[str, str]) -> None:
        if self.needs_gradients and all(sample.grad_norm is None for sample in samples_of(log)):
            return
        first = next(self.rule(log), None)
        if label["verdict"] in ("healthy", "recovered_spike"):
            self.false_alarms.append(first is not None)
        else:
            onset, interval = int(label["onset_step"]), int(label["logging_interval"])
            self.delays.append(None if first is None else (first - onset) / interval)

    def row(self) -> str:
        alarmed = [delay for delay in self.delays if delay is not None]
        caught = [delay for delay in alarmed if EARLIEST_CATCH <= delay <= LATEST_CATCH]
        cells = [
            self.name,
            self.response,
            f"{sum(self.false_alarms)} of {len(self.false_alarms)}",
            f"{len(caught)} of {len(self.delays)}",
            f"{len(alarmed)} of {len(self.delays)}",
            f"{statistics.median(caught):.0f}" if caught else "-",
        ]
        return "| " + " | ".join(cells) + " |"


def main(folder: Path) -> None:
    scores = [
        Score("training-guard", "rolls back or halts", training_guard),
        Score("Lightning, non-finite loss", "stops", non_finite_loss),
        Score("Megatron-LM, spiky or NaN loss", "reruns the step", megatron),
        Score("OLMo-core, 6 sigma", "skips the step", olmo_core),
        Score("ZClip", "clips", zclip, needs_gradients=True),
    ]
    with (folder / "index.csv").open(encoding="utf-8-sig", newline="") as index:
        for label in csv.DictReader(index):
            log = read_log(next(folder.glob(label["name"] + ".*")))
            for score in scores:
                score.add(log, label)
    print(
        "| Rule | Response | Sound runs alarmed | Lost runs caught | Lost runs ever alarmed | Median delay |"
    )
    print("|---|---|---|---|---|---|")
    print("\n".join(score.row() for score in scores))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
