"""How much of the gap in held-out loss each way closes, between a run at too high a rate and a tuned one.

`arc-training` (AGPL) is measured if it is installed. Exits 1 if the guard changes a bit of a tuned run.
"""

import argparse
import importlib.util
import json
import logging
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from cure_jobs import JOBS, SMALL, Job

Filter = Callable[[Job, float], bool]
"""It sees the gradients and the loss, may change the former, and says whether to update."""


def gradient_norm(job: Job, limit: float = math.inf) -> float:
    return float(torch.nn.utils.clip_grad_norm_(job.model.parameters(), limit))


def clipping() -> Filter:
    return lambda job, loss: math.isfinite(gradient_norm(job, 1.0))


def z_score_clipping() -> Filter:
    norms: list[float] = []

    def clip(job: Job, loss: float) -> bool:
        recent = norms[-50:]
        limit = statistics.fmean(recent) + 2.5 * statistics.stdev(recent) if len(recent) >= 10 else math.inf
        norms.append(min(gradient_norm(job, limit), limit))
        return True

    return clip


def six_sigma_skipping() -> Filter:
    losses: list[float] = []

    def admit(job: Job, loss: float) -> bool:
        recent = losses[-128:]
        losses.append(loss)
        return len(recent) < 10 or loss <= statistics.fmean(recent) + 6 * statistics.stdev(recent)

    return admit


def arc_controller() -> Filter:
    import arc

    controllers: list[Any] = []

    def admit(job: Job, loss: float) -> bool:
        if not controllers:
            controllers.append(arc.Controller(job.model, job.optimizer, verbose=False))
        return not controllers[0].step(torch.tensor(loss)).should_skip

    return admit


FILTERS = {"clip": clipping, "z-score": z_score_clipping, "6-sigma": six_sigma_skipping}
if importlib.util.find_spec("arc") is not None:
    FILTERS["ARC"] = arc_controller


def build(name: str, seed: int, times: float, steps: int) -> Job:
    torch.manual_seed(seed)
    make, rate = JOBS[name]
    return make(times * rate, steps)


def step_of(job: Job, admit: Filter | None = None) -> Callable[[object], torch.Tensor]:
    def step(batch: object) -> torch.Tensor:
        job.optimizer.zero_grad()
        loss = job.loss(job.model, batch)
        loss.backward()  # type: ignore[no-untyped-call]
        if admit is None or admit(job, loss.item()):
            job.optimizer.step()
        job.scheduler.step()
        return loss

    return step


@torch.no_grad()
def held_out_loss(job: Job) -> float:
    return job.loss(job.model.eval(), job.held_out).item()


def plain(job: Job, admit: Filter | None = None) -> float:
    step = step_of(job, admit)
    for batch in job.batches:
        step(batch)
    return held_out_loss(job)


def watched(job: Job) -> tuple[float, float]:
    """Return the held-out loss, and the passes as a multiple of the plain run's."""
    import guard

    # The guard does not look into a log record. It would hold a counter of the script's still in a race.
    count = logging.makeLogRecord({"passes": 0})
    step = step_of(job)

    def counted(batch: object) -> torch.Tensor:
        vars(count)["passes"] += 1
        return step(batch)

    with tempfile.TemporaryDirectory() as folder:
        for _ in guard.watch(job.model, job.optimizer, job.scheduler, dir=folder).train(counted, job.batches):
            pass
    return held_out_loss(job), vars(count)["passes"] / len(job.batches)


def unedited(name: str, seed: int, times: float, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "guard", "exec", "--dir", folder, "--", sys.executable, __file__]
        job = json.dumps([name, seed, times, steps])
        done = subprocess.run([*command, "--plain", job], capture_output=True, text=True, check=True)
    return float(done.stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=SMALL, help=f"of {', '.join(JOBS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--times", type=float, default=10, help="the multiple of the tuned rate")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--plain", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.plain:
        print(plain(build(*json.loads(options.plain))))
        return 0
    logging.getLogger("guard").setLevel(logging.ERROR)
    ways = [*FILTERS, "watch", "exec"]
    print(
        f"{'job':14}{'too high':>9}{'tuned':>8}"
        + "".join(f"{way:>9}" for way in ways)
        + "  passes  tuned run"
    )
    harmed = 0
    for name in options.names:
        rows = []
        for seed in options.seeds:
            faulty = (name, seed, options.times, options.steps)
            tuned = (name, seed, 1.0, options.steps)
            row = {way: plain(build(*faulty), make()) for way, make in FILTERS.items()}
            row |= {"bad": plain(build(*faulty)), "best": plain(build(*tuned)), "exec": unedited(*faulty)}
            row["watch"], row["passes"] = watched(build(*faulty))
            row["is_same"] = watched(build(*tuned))[0] == row["best"]
            rows.append(row)
        mean = {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}
        closed = "".join(f"{(mean['bad'] - mean[way]) / (mean['bad'] - mean['best']):9.0%}" for way in ways)
        bits = "same" if mean["is_same"] == 1 else "changed"
        harmed += bits == "changed"
        print(
            f"{name:14}{mean['bad']:9.3f}{mean['best']:8.3f}{closed}{mean['passes']:8.2f}  {bits}", flush=True
        )
    return int(harmed > 0)


if __name__ == "__main__":
    sys.exit(main())
