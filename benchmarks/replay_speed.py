"""The CPU time of `guard replay` on a long log of each format, and what the detectors cost per step.

Usage: python benchmarks/replay_speed.py [POINTS]
"""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from guard.detectors import GradientBaseline, Sample, SeriesMonitor

LINES = {
    "CSV": ("step,loss,grad_norm,lr\n", "{0},{1},{2},{3}\n"),
    "CSV, decimal commas": ("step;loss;grad_norm;lr\n", "{0};{1};{2};{3}\n"),
    "JSON Lines": ("", '{{"step": {0}, "loss": {1}, "grad_norm": {2}, "lr": {3}}}\n'),
    "console output": ("", "step {0} | loss {1} | norm {2} | lr {3}\n"),
}


def healthy_run(points: int) -> Iterator[Sample]:
    rng = random.Random(0)
    for step in range(points):
        loss = 2 + 3 * math.exp(-step / 2000) + rng.gauss(0, 0.3)
        yield Sample(step, round(loss, 5), round(1 + rng.random(), 5), round(1 - step / points, 6))


def microseconds_per_step(samples: list[Sample]) -> float:
    monitor, gradients = SeriesMonitor(), GradientBaseline()
    start = time.process_time()
    for sample in samples:
        monitor.observe(sample)
        gradients.observe(min(sample.grad_norm, gradients.limit))
    return (time.process_time() - start) / len(samples) * 1e6


def children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def seconds_to_replay(path: Path, points: int) -> float:
    start = children_cpu_seconds()
    output = subprocess.check_output([sys.executable, "-m", "guard", "replay", path, "--json"])
    if json.loads(output) != {"points": points, "incidents": []}:
        sys.exit(f"a healthy log was misread: {output[:200]!r}")
    return children_cpu_seconds() - start


def main(points: int) -> None:
    samples = list(healthy_run(points))
    print(f"detectors: {microseconds_per_step(samples):.1f} microseconds per step")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log"
        for name, (header, row) in LINES.items():
            text = header + "".join(row.format(*sample) for sample in samples)
            path.write_text(text.replace(".", ",") if ";" in header else text)
            print(f"{name}: {seconds_to_replay(path, points):.1f} s for {points:,} points", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
