"""What each command costs on a small and a large input, beside the plain way of doing the same.

Needs about 4 GB of disk. Usage: python benchmarks/commands.py [--groups NAME ...] [--lines N]
"""

import argparse
import json
import math
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from processes import GUARD, Command, side_by_side

JOB = Path(__file__).with_name("sized_job.py").resolve()
PYTHON = (sys.executable, "-c")

MAKE_CHECKPOINT = """
import sys, torch
tensors, width = map(int, sys.argv[1:])
torch.save({f"layers.{n}.weight": torch.randn(width, width) for n in range(tensors)}, "model.pt")
"""
LOAD_AND_TEST = "import torch; assert all(each.isfinite().all() for each in torch.load('model.pt').values())"
LOAD_AND_CONVERT = "import torch, safetensors.torch as s; s.save_file(torch.load('model.pt'), 'plain')"
CHECKPOINTS = {"50 tensors, 13 MB": (50, 256), "5,000 tensors, 82 MB": (5000, 64), "1 GB": (60, 2048)}

LOGS = {
    "CSV": ("step,loss,grad_norm,lr\n", "{0},{1},{2},{3}\n"),
    "JSON Lines": ("", '{{"step": {0}, "loss": {1}, "grad_norm": {2}, "lr": {3}}}\n'),
    "console output": ("", "step {0} | loss {1} | norm {2} | lr {3}\n"),
}
READ_LOSSES = {
    "CSV": "import csv; max(float(row['loss']) for row in csv.DictReader(open('log')))",
    "JSON Lines": "import json; max(json.loads(line)['loss'] for line in open('log'))",
    "console output": "import re; max(float(re.search('loss ([^ ]+)', line)[1]) for line in open('log'))",
}
READ_RECORD = """
import glob, sqlite3
for database in map(sqlite3.connect, glob.glob("runs/job/*.sqlite")):
    for (table,) in database.execute("select name from sqlite_master where type = 'table'").fetchall():
        database.execute(f'select * from "{table}"').fetchall()
"""


class Comparison(NamedTuple):
    command: str
    input: str
    plain: Command
    arguments: Command


def checkpoints(folder: Path, options: argparse.Namespace) -> Iterator[Comparison]:
    for name, (tensors, width) in CHECKPOINTS.items():
        side_by_side([(*PYTHON, MAKE_CHECKPOINT, str(tensors), str(width))], folder)
        yield Comparison("check", name, (*PYTHON, LOAD_AND_TEST), ["model.pt"])
        yield Comparison("export", name, (*PYTHON, LOAD_AND_CONVERT), ["model.pt", f"{tensors}.safetensors"])


def logs(folder: Path, options: argparse.Namespace) -> Iterator[Comparison]:
    for lines in (1000, options.lines):
        for name, (header, row) in LOGS.items():
            with (folder / "log").open("w") as log:
                log.write(header)
                log.writelines(row.format(*point) for point in healthy_curve(lines))
            plain = (*PYTHON, READ_LOSSES[name])
            yield Comparison("replay", f"{name}, {lines:,} lines", plain, ["log", "--json"])


def healthy_curve(points: int) -> Iterator[tuple[int, float, float, float]]:
    noise = random.Random(0)
    for step in range(points):
        loss = 2 + 3 * math.exp(-step / 2000) + noise.gauss(0, 0.3)
        yield step, round(loss, 5), round(1 + noise.random(), 5), round(1 - step / points, 6)


def runs(folder: Path, options: argparse.Namespace) -> Iterator[Comparison]:
    """The plain way to read a record is SQL, and to see a failed step again it is to train up to it."""
    for steps in (100, 20_000):
        script = [
            sys.executable,
            JOB,
            "watched",
            "--layers=4",
            "--width=32",
            "--batch=32",
            f"--steps={steps}",
        ]
        script.append(f"--bad-step={steps - 10}")
        run = ["--name=job", f"--dir=runs-{steps}"]
        side_by_side([(*GUARD, "exec", *run, "--", *script)], folder)
        read = (*PYTHON, READ_RECORD.replace("runs/", f"runs-{steps}/"))
        yield Comparison("incidents", f"{steps:,} steps", read, run)
        yield Comparison("report", f"{steps:,} steps", read, run)
        unguarded = ["by_hand" if word == "watched" else word for word in script]
        yield Comparison("repro", f"{steps:,} steps", unguarded, [*run, "--", *script])


def row_for(comparison: Comparison, folder: Path) -> str:
    plain, ours = side_by_side(
        [comparison.plain, (*GUARD, comparison.command, *comparison.arguments)], folder
    )
    if comparison.command == "replay" and json.loads(ours.output)["incidents"]:
        sys.exit(f"a healthy log was misread: {ours.output[:200]}")
    time = f"{ours.seconds:.1f} s | {ours.seconds / plain.seconds:.2f}"
    memory = f"{ours.megabytes:.0f} MB | {ours.megabytes / plain.megabytes:.2f}"
    return f"| {comparison.command} | {comparison.input} | {time} | {memory} |"


GROUPS = {group.__name__: group for group in (checkpoints, logs, runs)}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--groups", nargs="*", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--lines", type=int, default=10_000_000, help="Of the long logs.")
    options = parser.parse_args()
    print("| Command | Input | CPU time | ÷ plain | Peak | ÷ plain |")
    print("|---" * 6 + "|")
    for name in options.groups:
        with tempfile.TemporaryDirectory() as scratch:
            for comparison in GROUPS[name](Path(scratch), options):
                print(row_for(comparison, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
