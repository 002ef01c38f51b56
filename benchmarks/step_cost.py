"""What the guard adds to the time of training a GPT, beside other ways to watch for NaN and spikes.

One variant at a time takes turns with the plain loop, since a machine's speed drifts by more than the effect.
Each has a model of its own, and first takes small steps until it is past its start. A second plain loop shows
the noise. What the guard spends once, to start and to save at the end, is given apart.

Most of the noise is in the forward and backward passes. So "CPU time" is that of all threads, less the
model's own in those passes. It includes the guard's hooks inside them, and all that a variant's threads and
processes use during its turns. It leaves out the threads of DDP's process group, and waiting,
which the wall times include.

`arc-training` (AGPL) and `lightning` are measured if they are installed.

Usage: python benchmarks/step_cost.py [--steps N] [--ranks N ...]
"""

import argparse
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F

import guard
from guard.demo.gpt import GPT, load_text
from guard.launch.node_service import NodeService
from guard.runs.assignment import ASSIGNMENT_VARIABLE, Assignment
from guard_agents.frontends.run import CALLED_BY_SCRIPT
from guard_agents.frontends.unedited import hooks

TURN = 2
"""A variant's steps to each one of the plain loop."""
SMALL_STEPS = 80
"""The guard reads more in its first steps (`guard_agents.step.vigilance`), and ARC calibrates for 50."""
FIRST_CHECKPOINT_SECONDS = 3
# Copies take a share of the time on the clock, and here only a part of that time is the guard's.
CONFIG = {"failover.time_share": guard.GuardConfig().failover.time_share * TURN / (TURN + 1)}
SMALL = {"width": 256, "layers": 6, "heads": 4, "context": 128, "vocabulary": 512}
Step = Callable[[], object]


class HookTimer:
    """A profile function that adds up the CPU time of the guard's code, and of all that this calls.

    Except for the model's own functions: where the guard wraps one, it calls it by the name `original`.
    """

    def __init__(self) -> None:
        self.seconds = self._since = 0.0
        self._is_guards = [False]

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        stack, was_guards = self._is_guards, self._is_guards[-1]
        if event == "call":
            is_called_back = (
                was_guards and getattr(_wrapped_by(frame.f_back), "__code__", None) is frame.f_code
            )
            stack.append(_is_guards(frame) or (was_guards and not is_called_back))
        elif event == "c_call":
            stack.append(was_guards and _wrapped_by(frame) is not function)
        elif len(stack) > 1:
            stack.pop()
        if stack[-1] != was_guards:
            since, self._since = self._since, time.thread_time()
            self.seconds += self._since - since if was_guards else 0


def _is_guards(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("guard_agents.")


def _wrapped_by(frame: FrameType | None) -> object:
    return frame.f_locals.get("original") if frame and _is_guards(frame) else None


class Training:
    def __init__(self) -> None:
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        self.model = gpt = GPT(**SMALL)
        if dist.is_initialized():
            self.model = torch.nn.parallel.DistributedDataParallel(gpt)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4)
        self.text, self.context, self.is_warming_up = load_text(), SMALL["context"], True
        self.wall_in_model = self.cpu_in_model = 0.0
        self.remark = ""

    def batch(self) -> torch.Tensor:
        rows, length = (4, 8) if self.is_warming_up else (8, self.context)
        return self.text[torch.randint(len(self.text) - length - 1, (rows, 1)) + torch.arange(length + 1)]

    def step(self, batch: torch.Tensor, check: Callable[[torch.Tensor], object] = id) -> torch.Tensor:
        self.optimizer.zero_grad()
        with self._timing_the_model():
            loss = F.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            loss.backward()
        check(loss)
        self.optimizer.step()
        return loss

    def logged_step(self, check: Callable[[torch.Tensor], object] = id) -> float:
        """It reads its loss, as a real loop would."""
        return self.step(self.batch(), check).item()

    @contextmanager
    def _timing_the_model(self) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.thread_time()
        sys.setprofile(in_hooks := HookTimer())
        yield
        sys.setprofile(None)
        self.cpu_in_model += time.thread_time() - cpu - in_hooks.seconds
        self.wall_in_model += time.perf_counter() - wall - in_hooks.seconds


@contextmanager
def plain(training: Training, folder: str) -> Iterator[Step]:
    yield training.logged_step


@contextmanager
def watched(training: Training, folder: str) -> Iterator[Step]:
    started = time.perf_counter()
    run = guard.watch(training.model, training.optimizer, dir=folder, config=CONFIG)
    with closing(
        run.train(training.step, lambda epoch: (training.batch() for _ in itertools.count()))
    ) as steps:
        next(steps)
        once = time.perf_counter() - started
        time.sleep(FIRST_CHECKPOINT_SECONDS)
        yield lambda: next(steps).loss
        started = time.perf_counter()
    once += time.perf_counter() - started
    training.remark = f"start and end, once: {once:.2f} s; incidents: {len(run.incidents)}"


def serve_node(name: str) -> None:
    NodeService(name, "node")
    multiprocessing.parent_process().join()


@contextmanager
def with_failover(training: Training, folder: str) -> Iterator[Step]:
    """As under `guard run`, with the node's service in a child of rank 0, which is charged for all of it."""
    name = f"benchmark{folder}"
    service = multiprocessing.get_context("spawn").Process(target=serve_node, args=(name,))
    if is_first := not dist.is_initialized() or dist.get_rank() == 0:
        service.start()
    assignment = Assignment(default_name="failover", job="a", service=name)
    os.environ[ASSIGNMENT_VARIABLE] = assignment.model_dump_json()
    with watched(training, folder) as step:
        del os.environ[ASSIGNMENT_VARIABLE]
        yield step
    if is_first:
        service.kill()


@contextmanager
def unedited(training: Training, folder: str) -> Iterator[Step]:
    """As `guard exec` would guard it. The hooks stay in the process, and rest in the plain loop's turns."""
    assignment = Assignment(default_name="unedited", dir=folder, config=CONFIG, job="a", supervised=False)
    os.environ[ASSIGNMENT_VARIABLE] = assignment.model_dump_json()
    hooks.install()
    CALLED_BY_SCRIPT.clear()
    script = hooks.current_script()
    script.made(training.optimizer)
    script.has_own_guard = False

    def step() -> None:
        script.is_left_to_a_trainer = False
        training.logged_step()
        script.is_left_to_a_trainer = True

    with closing(script):
        step()
        time.sleep(FIRST_CHECKPOINT_SECONDS)
        yield step


@contextmanager
def with_arc(training: Training, folder: str) -> Iterator[Step]:
    import arc

    skips = []
    with closing(arc.Controller(training.model, training.optimizer, verbose=False)) as controller:
        yield partial(training.logged_step, lambda loss: skips.append(controller.step(loss).should_skip))
    training.remark = f"skips asked for: {sum(skips)}"


@contextmanager
def with_spike_detection(training: Training, folder: str) -> Iterator[Step]:
    from lightning.fabric.plugins.environments import LightningEnvironment
    from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy
    from lightning.fabric.utilities.spike import SpikeDetection

    strategy = SingleDeviceStrategy("cpu")
    if dist.is_initialized():
        devices = [torch.device("cpu")] * dist.get_world_size()
        strategy = DDPStrategy(parallel_devices=devices, cluster_environment=LightningEnvironment())
    fabric, count = SimpleNamespace(strategy=strategy, global_rank=0), itertools.count()
    detection = SpikeDetection(exclude_batches_path=folder)
    yield lambda: detection.on_train_batch_end(
        fabric, training.step(training.batch()).detach(), None, next(count)
    )


@contextmanager
def with_isnan(training: Training, folder: str) -> Iterator[Step]:
    def check(loss: torch.Tensor) -> None:
        if any(each.isnan().any() or each.grad.isnan().any() for each in training.model.parameters()):
            raise FloatingPointError

    yield partial(training.logged_step, check)


@contextmanager
def with_detect_anomaly(training: Training, folder: str) -> Iterator[Step]:
    def step() -> None:
        with torch.autograd.detect_anomaly():
            training.logged_step()

    yield step


class Variant(NamedTuple):
    name: str
    running: Callable[[Training, str], AbstractContextManager[Step]]
    share: float
    """Of `--steps`. One that does the same in each step, or is slow, needs fewer."""
    small_steps: int = 3
    module: str = "torch"
    is_outside_the_model: bool = True


VARIANTS = [
    Variant("plain loop again", plain, 0.2),
    Variant("isnan per tensor", with_isnan, 0.1),
    Variant("detect_anomaly", with_detect_anomaly, 0.05, is_outside_the_model=False),
    Variant("SpikeDetection", with_spike_detection, 0.2, module="lightning"),
    Variant("arc-training", with_arc, 0.7, SMALL_STEPS, module="arc"),
    Variant("guard.watch", watched, 1, SMALL_STEPS),
    Variant("guard run", with_failover, 0.6, SMALL_STEPS),
    Variant("guard exec", unedited, 0.6, SMALL_STEPS),
]


class Spent(NamedTuple):
    """By the training thread, in seconds for each step."""

    wall: float
    wall_outside_model: float
    cpu: float
    cpu_outside_model: float


def take_turn(training: Training, step: Step, steps: int) -> Spent:
    training.wall_in_model = training.cpu_in_model = 0.0
    wall, cpu = time.perf_counter(), time.thread_time()
    for _ in range(steps):
        step()
    wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
    return Spent(
        *(each / steps for each in (wall, wall - training.wall_in_model, cpu, cpu - training.cpu_in_model))
    )


def background_seconds(plain_threads: set[int]) -> float:
    """The CPU time so far of all other threads, ended ones too, and of child processes."""

    def seconds(task: Path) -> float:
        return int((task / "schedstat").read_text().split()[0]) / 1e9

    plain = sum(
        seconds(Path(f"/proc/self/task/{each}")) for each in plain_threads - {threading.get_native_id()}
    )
    children = (Path(f"/proc/{child.pid}/task") for child in multiprocessing.active_children())
    theirs = sum(seconds(task) for tasks in children for task in tasks.iterdir())
    return time.process_time() - time.thread_time() - plain + theirs


def compare(variant: Variant, baseline: Training, steps: int, folder: str, plain_threads: set[int]) -> str:
    training = Training()
    with variant.running(training, folder) as step:
        for _ in range(variant.small_steps):
            step()
        training.is_warming_up = False
        step()
        rounds, background, turns = max(2, round(steps * variant.share / TURN)), 0.0, []
        for _ in range(rounds):
            before, ours = background_seconds(plain_threads), take_turn(training, step, TURN)
            background += (background_seconds(plain_threads) - before) / (rounds * TURN)
            turns.append((ours, take_turn(baseline, baseline.logged_step, 1)))
    usual = Spent(*map(statistics.mean, zip(*(theirs for _, theirs in turns), strict=True)))

    def extra(field: str, whole: float, more: float = 0.0) -> str:
        each = [(getattr(ours, field) - getattr(theirs, field) + more) / whole for ours, theirs in turns]
        return f"{statistics.mean(each):+7.2%} ± {statistics.stdev(each) / len(each) ** 0.5:.2%}"

    cells = [
        f"{rounds * TURN:3} steps beside {1e3 * usual.wall:.0f} ms",
        f"wall time {extra('wall', usual.wall)}",
    ]
    if variant.is_outside_the_model:
        cells += [
            f"outside the model {extra('wall_outside_model', usual.wall)}",
            f"CPU time {extra('cpu_outside_model', usual.cpu, background)}",
            f"of which in the background {background / usual.cpu:+.2%}",
        ]
    return "  ".join([*cells, training.remark]).rstrip()


def measure(rank: int, ranks: int, steps: int, folder: str) -> None:
    warnings.filterwarnings("ignore", "Anomaly Detection")
    torch.set_num_threads(1)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    else:  # so that the guard's threads cannot hide on an idle core
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    baseline = Training()
    baseline.is_warming_up = False
    for _ in range(3):
        baseline.logged_step()
    plain_threads = {thread.id for thread in psutil.Process().threads()}
    say = partial(print, flush=True) if rank == 0 else id
    size = sum(parameter.numel() for parameter in baseline.model.parameters())
    say(f"{size / 1e6:.1f}M parameters, {ranks} rank(s) on cpu. Extra, ± standard error:")
    for variant in VARIANTS:
        if importlib.util.find_spec(variant.module) is None:
            say(f"  {variant.name:17} is not installed")
        else:
            say(f"  {variant.name:17} {compare(variant, baseline, steps, folder, plain_threads)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="of `guard.watch` (default: 90 on one rank, 54 on several)")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for ranks in options.ranks:
        steps = options.steps or (90 if ranks == 1 else 54)
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(measure, (ranks, steps, folder), nprocs=ranks)


if __name__ == "__main__":
    main()
