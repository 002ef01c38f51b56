"""What the guard adds to the time of training a GPT, beside per-tensor `isnan` checks and `detect_anomaly`.

The variants take turns of a few steps on one model, since a machine's speed drifts by more than the
effect. All the time of each turn counts, so the guard's snapshots and audits do too. A second plain loop
shows the noise. What the guard spends once, to start and to save at the end, is given apart.

Most of the noise is in the forward and backward passes, so a second column leaves those out of both sides. It
is sharper, but blind to what a variant does to them.

Usage: python benchmarks/step_cost.py [--gpu] [--steps N] [--ranks N ...]
"""

import argparse
import itertools
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F

import guard
from guard.assignment import ASSIGNMENT_VARIABLE, Assignment
from guard.demo.gpt import GPT, load_text
from guard_agents.frontends.run import CALLED_BY_SCRIPT
from guard_agents.frontends.unedited import hooks

TURN = 2
GUARDS_SHARE_OF_STEPS = 1 / (4 + 1 / 4 + 1 / 16)
SMALL = {"width": 256, "layers": 6, "heads": 4, "context": 128, "vocabulary": 512}
GPT2 = {"width": 768, "layers": 12, "heads": 12, "context": 1024, "vocabulary": 50304}
Turns = dict[str, dict[int, tuple[float, float]]]
"""For each variant and round, its seconds in all and without forward and backward."""


class Training:
    def __init__(self, on_gpu: bool) -> None:
        torch.manual_seed(0)
        self.device, shape = ("cuda", GPT2) if on_gpu else ("cpu", SMALL)
        self.model = gpt = GPT(**shape).to(self.device)
        if on_gpu:
            gpt.head.weight = gpt.tokens.weight
        if dist.is_initialized():
            self.model = torch.nn.parallel.DistributedDataParallel(gpt)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=on_gpu or None)
        self.text, self.offsets = load_text(), torch.arange(shape["context"] + 1)
        self.seconds_in_model = 0.0

    def batches(self) -> Iterator[torch.Tensor]:
        while True:
            yield self.text[torch.randint(len(self.text) - len(self.offsets), (8, 1)) + self.offsets]

    def step(self, batch: torch.Tensor, check: Callable[[], None] = lambda: None) -> torch.Tensor:
        batch = batch.to(self.device, non_blocking=True)
        self.optimizer.zero_grad()
        started = time.perf_counter()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            loss = F.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        self.seconds_in_model += time.perf_counter() - started
        check()
        self.optimizer.step()
        return loss

    def check_each_tensor(self) -> None:
        for parameter in self.model.parameters():
            if parameter.isnan().any() or parameter.grad.isnan().any():
                raise FloatingPointError

    def step_detecting_anomalies(self, batch: torch.Tensor) -> torch.Tensor:
        with torch.autograd.detect_anomaly():
            return self.step(batch)


class Unedited(Training):
    """A second model, guarded as `guard exec` would. Its hooks rest during the other variants' turns."""

    def __init__(self, on_gpu: bool, folder: str, config: dict[str, float]) -> None:
        assignment = Assignment(default_name="unedited", dir=folder, config=config, job="a", supervised=False)
        os.environ[ASSIGNMENT_VARIABLE] = assignment.model_dump_json()
        hooks.install()
        super().__init__(on_gpu)
        CALLED_BY_SCRIPT.clear()
        self.script = hooks.current_script()
        self.script.has_own_guard, self.script.is_left_to_a_trainer = False, True

    def step(self, batch: torch.Tensor, check: Callable[[], None] = lambda: None) -> torch.Tensor:
        self.script.is_left_to_a_trainer = False
        loss = super().step(batch)
        self.script.is_left_to_a_trainer = True
        return loss


def measure(rank: int, ranks: int, steps: int, on_gpu: bool, folder: str) -> None:
    warnings.filterwarnings("ignore", "Anomaly Detection")
    torch.set_num_threads(1)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    else:  # so that the guard's threads cannot hide on an idle core
        os.sched_setaffinity(0, os.sched_getaffinity(0) if on_gpu else {max(os.sched_getaffinity(0))})
    training = Training(on_gpu)
    data = training.batches()
    for batch in itertools.islice(data, 3):
        training.step(batch)

    started = time.perf_counter()
    # Snapshots take a share of the time on the clock, and here only a part of that time is the guard's.
    config = {"snapshot.time_share": guard.GuardConfig().snapshot.time_share * GUARDS_SHARE_OF_STEPS}
    run = guard.watch(training.model, training.optimizer, dir=folder, config=config)
    guarded = run.train(training.step, lambda epoch: training.batches())
    next(guarded)
    time.sleep(waited := 5)  # the first checkpoint is written meanwhile
    once = time.perf_counter() - started - waited
    unedited = Unedited(on_gpu, folder, config)
    for batch in itertools.islice(data, 3):
        unedited.step(batch)
    time.sleep(waited)

    # Each logs its loss, as a real loop would. The slow peers need fewer turns to show their cost.
    variants = {
        "plain loop": (1, lambda: training.step(next(data)).item()),
        "plain loop again": (1, lambda: training.step(next(data)).item()),
        "guard.watch": (1, lambda: next(guarded).loss),
        "guard exec": (1, lambda: unedited.step(next(data)).item()),
        "isnan per tensor": (4, lambda: training.step(next(data), training.check_each_tensor).item()),
        "detect_anomaly": (16, lambda: training.step_detecting_anomalies(next(data)).item()),
    }
    turns: Turns = {name: {} for name in variants}
    for round_number in range(steps // TURN):
        for name in random.Random(round_number).sample(list(variants), len(variants)):
            every, step = variants[name]
            if round_number % every == 0:
                training.seconds_in_model = unedited.seconds_in_model = 0.0
                started = time.perf_counter()
                for _ in range(TURN):
                    step()
                seconds = time.perf_counter() - started
                turns[name][round_number] = (
                    seconds,
                    seconds - training.seconds_in_model - unedited.seconds_in_model,
                )
    started = time.perf_counter()
    guarded.close()
    once += time.perf_counter() - started
    unedited.script.close()
    if rank == 0:
        size = sum(parameter.numel() for parameter in training.model.parameters())
        print(f"{size / 1e6:.1f}M parameters, {ranks} rank(s) on {training.device}, {steps} steps each")
        show(turns, on_gpu)
        print(f"  the guard's start and end, once: {once:.2f} s; incidents: {len(run.incidents)}")


def show(turns: Turns, on_gpu: bool) -> None:
    plain = turns.pop("plain loop")
    usual = statistics.mean(whole for whole, _ in plain.values())
    print(f"  A plain step takes {1e3 * usual / TURN:.1f} ms. Extra time, with its standard error:")
    for name, seconds in turns.items():
        cells = []
        for column, title in enumerate(["in all"] if on_gpu else ["in all", "without forward and backward"]):
            extra = [(spent[column] - plain[number][column]) / usual for number, spent in seconds.items()]
            error = statistics.stdev(extra) / len(extra) ** 0.5
            cells.append(f"{statistics.mean(extra):+7.2%} ± {error:.2%} {title}")
        print(f"  {name:18}", *cells, sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="GPT-2 124M in bf16, 8 x 1,024 tokens, one GPU")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for ranks in [1] if options.gpu else options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(measure, (ranks, options.steps, options.gpu, folder), nprocs=ranks)


if __name__ == "__main__":
    main()
