"""Time from a fault to the end of the next good step, on the demo's model, beside plain Ray Train.

Plain Ray Train does not notice a bad batch or a NaN weight. Its only remedy is a restart, so those two are
set beside its time after a kill.
"""

import argparse
import statistics
import tempfile

from fault_job import (
    CHECKPOINT_EVERY,
    HANG_TIMEOUT,
    Job,
    private_ray,
    under_guard_run,
    under_guarded_trainer,
    under_plain_ray_train,
)

PLAIN = "plain Ray Train"
ONLY_ONCE = "nan_weight"
"""The guard halts a run in which it comes back."""
JOBS = [
    (PLAIN, under_plain_ray_train, ["kill"]),
    ("guard run", under_guard_run, ["kill"]),
    ("GuardedTrainer", under_guarded_trainer, ["kill"]),
    ("guard run", under_guard_run, ["freeze"]),
    ("guard run", under_guard_run, ["bad_batch", "nan_weight"]),
]


def outages(launch, kinds: list[str], repeats: int) -> dict[str, list[float]]:
    # Late in the interval, so that Ray Train has committed its checkpoint; on each rank in turn.
    order = [kind for kind in kinds for _ in range(1 if kind == ONLY_ONCE else repeats)]
    faults = [((place + 2) * CHECKPOINT_EVERY - 10 + place % 2, kind) for place, kind in enumerate(order)]
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, "demo", steps=faults[-1][0] + 5, faults=faults)
        launch(job)
        steps = job.read_log("steps")
        return {
            kind: [next(end for end, start in steps if start > met) - met for met, _ in job.read_log(kind)]
            for kind in kinds
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="faults of each kind")
    repeats = parser.parse_args().repeats
    with private_ray():
        results = {
            (kind, name): seconds
            for name, launch, kinds in JOBS
            for kind, seconds in outages(launch, kinds, repeats).items()
        }
    baseline = statistics.median(results["kill", PLAIN])
    print(f"Fault to next good step, 2 workers, medians, hang_timeout {HANG_TIMEOUT} s")
    for (kind, name), seconds in results.items():
        median, spread = (
            statistics.median(seconds),
            f"of {len(seconds)}: {min(seconds):.3f} to {max(seconds):.3f}",
        )
        ratio = (
            f"{median / baseline:.2f}x the time"
            if median > baseline / 10
            else f"{baseline / median:.0f}x faster"
        )
        print(f"{kind:12}{name:17}{median:7.3f} s  {spread:25}{ratio}")


if __name__ == "__main__":
    main()
