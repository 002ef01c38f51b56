"""Mixed faults in real two-worker jobs, guarded and on plain Ray Train.

Useful time is what the job's steps take with no fault, as a share of the time from its first step to its end.
A job that ends without a healthy model has none. Exits 1 unless every guarded job ends with one.
"""

import argparse
import contextlib
import itertools
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from unittest import mock

from fault_job import CHECKPOINT_EVERY, Job, private_ray, under_guard_run, under_plain_ray_train

import guard

STEPS = 1000
HEALTHY_ERROR = 0.1
"""An untrained model's is about 0.4."""
MIXES = {
    "processes": {"kill": 3, "freeze": 1, "coordinator_kill": 3},
    "numerics": {"bad_batch": 10, "divergence": 1, "coordinator_kill": 2},
    "everything": {
        "bad_batch": 5,
        "divergence": 1,
        "kill": 1,
        "freeze": 1,
        "damaged_checkpoint": 2,
        "coordinator_kill": 1,
    },
}


@dataclass
class Outcome:
    faults: int
    seconds: float
    step_seconds: float
    is_healthy: bool

    def describe(self, step_seconds: float) -> str:
        if not self.is_healthy:
            return "0% (no healthy model)"
        return f"{STEPS * step_seconds / self.seconds:.0%} of {self.seconds:.0f} s"


def schedule(mix: dict[str, int], generator: random.Random) -> list[tuple[int, str]]:
    """Evenly spread after the second checkpoint, in a random order."""
    kinds = [kind for kind, count in mix.items() for _ in range(count)]
    generator.shuffle(kinds)
    first = 2 * CHECKPOINT_EVERY + 20
    gap = (STEPS - CHECKPOINT_EVERY - first) // len(kinds)
    return [(first + place * gap + generator.randrange(gap // 2), kind) for place, kind in enumerate(kinds)]


@contextlib.contextmanager
def coordinator_under_fire(job: Job):
    """`guard serve`, killed whenever the job logs that fault, and started again at once."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "guard", "serve", "--dir", job.folder, "--listen", address]
    over = threading.Event()

    def keep_serving() -> None:
        for kills in itertools.count():
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
                while len(job.read_log("coordinator_kill")) <= kills and not over.wait(0.05):
                    pass
                server.kill()
            if over.is_set():
                return

    thread = threading.Thread(target=keep_serving)
    thread.start()
    try:
        with mock.patch.dict(os.environ, GUARD_ADDRESS=address):
            yield
    finally:
        over.set()
        thread.join()


def guarded(job: Job) -> None:
    with coordinator_under_fire(job):
        try:
            under_guard_run(job)
        except guard.GuardError as error:
            print(f"the guarded job failed: {error}", file=sys.stderr)


def measure(launch, faults: list[tuple[int, str]]) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, "regression", STEPS, faults)
        launch(job)
        times = [when for when, _ in job.read_log("steps")]
        return Outcome(
            faults=sum(len(job.read_log(kind)) for kind in {kind for _, kind in faults}),
            seconds=times[-1] - times[0],
            step_seconds=statistics.median(later - earlier for earlier, later in itertools.pairwise(times)),
            is_healthy=any(error < HEALTHY_ERROR for _, error in job.read_log("error")),
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", nargs="+", choices=MIXES, default=list(MIXES))
    options = parser.parse_args()
    results = {}
    with private_ray():
        for name in options.jobs:
            faults = schedule(MIXES[name], random.Random(f"{name} {options.seed}"))
            results[name] = measure(guarded, faults), measure(under_plain_ray_train, faults)
    print(f"{'job':12}{'faults':8}{'useful time, guarded':24}on plain Ray Train")
    for name, (ours, plain) in results.items():
        shares = ours.describe(plain.step_seconds), plain.describe(plain.step_seconds)
        print(f"{name:12}{ours.faults:<8}{shares[0]:24}{shares[1]}")
    return 0 if all(ours.is_healthy for ours, _ in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
