"""How much of the gap in held-out loss each way closes, between a run at too high a rate and a tuned one.

`arc-training` (AGPL) is measured if it is installed. Exits 1 if the guard changes a bit of a tuned run.
"""

import argparse
import importlib.util
import json
import logging
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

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


class Case(NamedTuple):
    """One job at a multiple of its tuned rate."""

    name: str
    seed: int
    times: float
    steps: int
    device: str


def build(case: Case) -> Job:
    torch.set_num_threads(1)
    if case.device != "cpu":  # or no two runs would have the same bits
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    torch.manual_seed(case.seed)
    make, rate = JOBS[case.name]
    job = make(case.times * rate, case.steps)
    job.move_to(case.device)
    return job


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


def unedited(case: Case) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "guard", "exec", "--dir", folder, "--", sys.executable, __file__]
        done = subprocess.run([*command, "--plain", json.dumps(case)], capture_output=True, check=True)
    return float(done.stdout)


def measure(faulty: Case) -> dict[str, float]:
    """Return the held-out loss of each way, and what the guard has spent and changed."""
    logging.getLogger("guard").setLevel(logging.ERROR)
    tuned = faulty._replace(times=1.0)
    row = {way: plain(build(faulty), make()) for way, make in FILTERS.items()}
    row |= {"bad": plain(build(faulty)), "best": plain(build(tuned)), "exec": unedited(faulty)}
    row["watch"], row["passes"] = watched(build(faulty))
    row["is_same"] = watched(build(tuned))[0] == row["best"]
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=SMALL, help=f"of {', '.join(JOBS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--times", type=float, default=10, help="the multiple of the tuned rate")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--at-once", type=int, default=1, help="how many seeds and jobs run side by side")
    parser.add_argument("--plain", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.plain:
        print(plain(build(Case(*json.loads(options.plain)))))
        return 0
    ways = [*FILTERS, "watch", "exec"]
    print(
        f"{'job':14}{'too high':>9}{'tuned':>8}"
        + "".join(f"{way:>9}" for way in ways)
        + "  passes  tuned run"
    )
    cases = [
        Case(name, seed, options.times, options.steps, options.device)
        for name in options.names
        for seed in options.seeds
    ]
    harmed = 0
    with ProcessPoolExecutor(options.at_once, multiprocessing.get_context("spawn")) as pool:
        measured = pool.map(measure, cases)
        for name in options.names:
            rows = [next(measured) for _ in options.seeds]
            mean = {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}
            gap = mean["bad"] - mean["best"]
            closed = "".join(f"{(mean['bad'] - mean[way]) / gap:9.0%}" for way in ways)
            bits = "same" if mean["is_same"] == 1 else "changed"
            harmed += bits == "changed"
            losses = f"{mean['bad']:9.3f}{mean['best']:8.3f}"
            print(f"{name:14}{losses}{closed}{mean['passes']:8.2f}  {bits}", flush=True)
    return int(harmed > 0)


if __name__ == "__main__":
    sys.exit(main())
