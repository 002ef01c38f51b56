"""The two-worker job of restart.py and chaos.py: the same model and faults, guarded or on plain Ray Train."""

import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from guard.demo.gpt import GPT, load_text
from guard.demo.job import BATCH, PADDING, next_character_loss, windows

WORKERS = 2
CHECKPOINT_EVERY = 100
HANG_TIMEOUT = 5
DEADLY = ("kill", "freeze", "damaged_checkpoint")
"""A damaged checkpoint comes with a kill, or nothing would read it."""


@dataclass
class Job:
    folder: str
    task: str
    steps: int
    faults: list[tuple[int, str]] = field(default_factory=list)

    def log(self, name: str, value: float) -> None:
        with Path(self.folder, f"{name}.log").open("a") as file:
            print(time.time(), value, file=file)

    def read_log(self, name: str) -> list[tuple[float, float]]:
        path = Path(self.folder, f"{name}.log")
        lines = path.read_text().splitlines() if path.exists() else []
        return [(float(when), float(value)) for when, value in map(str.split, lines)]


class Regression:
    """Learns in a hundred steps, so that a healthy model is easy to tell from a spoilt one."""

    sleep = 0.02
    """Each step also waits this long, as it would for an accelerator."""

    def __init__(self) -> None:
        self.teacher = torch.randn(32, 1) / 32**0.5
        self.model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 1))
        self.optimizer = partial(torch.optim.SGD, lr=0.01, momentum=0.9)

    def loss(self, model: nn.Module, seed: int, is_bad: bool) -> torch.Tensor:
        generator = torch.Generator().manual_seed(seed)
        inputs, noise = torch.randn(64, 32, generator=generator), torch.randn(64, 1, generator=generator)
        if is_bad:
            inputs[0, 0] = float("nan")
        return nn.functional.mse_loss(model(inputs), (inputs @ self.teacher).tanh() + 0.3 * noise)

    def held_out_loss(self) -> torch.Tensor:
        inputs = torch.randn(4096, 32)
        return nn.functional.mse_loss(self.model(inputs), (inputs @ self.teacher).tanh())


class Demo:
    """The model and the text of `guard demo`."""

    sleep = 0.0

    def __init__(self) -> None:
        self.text = load_text()
        self.model = GPT()
        self.optimizer = partial(torch.optim.AdamW, lr=1e-3)

    def loss(self, model: nn.Module, seed: int, is_bad: bool) -> torch.Tensor:
        batch = windows(self.text, BATCH, seed)
        return next_character_loss(model, batch.fill_(PADDING) if is_bad else batch)

    def held_out_loss(self) -> torch.Tensor:
        return self.loss(self.model, seed=-1, is_bad=False)


class Training:
    """Ranks take turns by step to meet a fault. Each is logged once, and only a bad batch comes back."""

    def __init__(self, job: Job, wrap) -> None:
        torch.manual_seed(0)
        self.job = job
        self.task = {"regression": Regression, "demo": Demo}[job.task]()
        self.model = wrap(self.task.model)
        self.optimizer = self.task.optimizer(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: self._lr_factor(step))
        self.rank = dist.get_rank()
        self._began = 0.0

    def _lr_factor(self, step: int) -> float:
        """A divergence is a schedule that climbs past the stable rate, and stays there."""
        onsets = [onset for onset, kind in self.job.faults if kind == "divergence" and onset <= step]
        final_decay = min(1, (self.job.steps - step) / 100)
        return final_decay * (1 + min(step - onsets[0], 49) if onsets else 1)

    def step(self, index: int) -> torch.Tensor:
        self._began = time.time()
        kinds = self._faults_at(index) - {"nan_weight"}
        for kind in kinds:
            self._meet(kind, index)
        self.optimizer.zero_grad()
        loss = self.task.loss(self.model, WORKERS * index + self.rank, is_bad="bad_batch" in kinds)
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        time.sleep(self.task.sleep)
        return loss

    def after_step(self, index: int) -> None:
        if self.rank == 0:
            self.job.log("steps", self._began)
        if "nan_weight" in self._faults_at(index):
            self._meet("nan_weight", index)

    def log_quality(self) -> None:
        if self.rank == 0:
            self.job.log("error", self.task.held_out_loss().item())

    def _faults_at(self, index: int) -> set[str]:
        return {kind for step, kind in self.job.faults if step == index and self.rank == index % WORKERS}

    def _meet(self, kind: str, index: int) -> None:
        if index in (step for _, step in self.job.read_log(kind)):
            return
        self.job.log(kind, index)
        if kind == "nan_weight":
            next(self.model.parameters()).data.fill_(float("nan"))
        if kind == "damaged_checkpoint":
            self._damage_newest_checkpoint()
        if kind in DEADLY:
            os.kill(os.getpid(), signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)

    def _damage_newest_checkpoint(self) -> None:
        files = (
            path for pattern in ("*.distcp", "state.pt") for path in Path(self.job.folder).rglob(pattern)
        )
        newest = max(files, key=lambda path: path.stat().st_mtime)
        os.truncate(newest, newest.stat().st_size // 2)


def guarded_loop(job: Job) -> None:
    import guard

    training = Training(job, guard.prepare)
    config = {"checkpoint": {"every": CHECKPOINT_EVERY}, "hang_timeout": HANG_TIMEOUT}
    run = guard.watch(
        training.model, training.optimizer, training.scheduler, name="job", dir=job.folder, config=config
    )
    for step in run.train(training.step, range(job.steps), epochs=1):
        training.after_step(step.index)
    training.log_quality()


def plain_loop(job: Job) -> None:
    import ray.train.torch

    training, first = Training(job, ray.train.torch.prepare_model), 0
    parts = {"model": training.model, "optimizer": training.optimizer, "scheduler": training.scheduler}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"))
        first = state["step"]
        for name, part in parts.items():
            part.load_state_dict(state[name])
    for index in range(first, job.steps):
        training.step(index)
        training.after_step(index)
        if (index + 1) % CHECKPOINT_EVERY == 0:
            with tempfile.TemporaryDirectory() as folder:
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save(state | {"step": index + 1}, Path(folder, "state.pt"))
                ray.train.report({}, ray.train.Checkpoint(folder) if training.rank == 0 else None)
    training.log_quality()


def under_guard_run(job: Job) -> None:
    from guard.launch.script import launch_script

    launch_script(__file__, [json.dumps(asdict(job))], workers=WORKERS)


def under_guarded_trainer(job: Job) -> None:
    import guard

    guard.GuardedTrainer(lambda: guarded_loop(job), **_trainer_arguments(job)).fit()


def under_plain_ray_train(job: Job) -> None:
    """With Ray's defaults, but for the guard's hang timeout and enough retries for every fault."""
    import ray.train.torch

    settings = {
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "2",
        "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": str(HANG_TIMEOUT),
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "1",
    }
    deaths = sum(kind in DEADLY for _, kind in job.faults)
    arguments = _trainer_arguments(job, failure_config=ray.train.FailureConfig(max_failures=deaths))
    with mock.patch.dict(os.environ, settings), contextlib.suppress(ray.train.WorkerGroupError):
        ray.train.torch.TorchTrainer(lambda: plain_loop(job), **arguments).fit()


def _trainer_arguments(job: Job, **run_options) -> dict:
    import ray.train

    return {
        "scaling_config": ray.train.ScalingConfig(num_workers=WORKERS),
        "run_config": ray.train.RunConfig(name="job", storage_path=job.folder, **run_options),
    }


@contextlib.contextmanager
def private_ray():
    """One Ray for all the jobs, whose workers can import this file."""
    from guard.launch.connection import connect_to_ray

    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, settings), connect_to_ray("local", quiet=True):
        yield


if __name__ == "__main__":
    guarded_loop(Job(**json.loads(sys.argv[1])))
