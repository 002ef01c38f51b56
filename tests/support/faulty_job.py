"""A small deterministic DDP job that meets the faults it is told to.

Usage: faulty_job.py [ATTEMPT:RANK:STEP:FAULT ...]
"""

import hashlib
import os
import random
import re
import resource
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

STEPS = 60
HANG_TIMEOUT = 3
CONFIG = {"checkpoint": {"every": 5}}
ECC_ERROR = "CUDA error: uncorrectable ECC error encountered"
NCCL_ERROR = "NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.27.3\nncclSystemError"
WATCHDOG_TIMEOUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=89)"


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3)


def batch_at(index, rank):
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(100 * index + rank))
    return inputs, inputs.sum(1, keepdim=True).sin()


def update(model, optimizer, batch):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss


def digest(model):
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()


def plain_digest(rank, without=None):
    """What the job must end with, from a loop with no guard and no fault."""
    model, optimizer = build()
    model = nn.parallel.DistributedDataParallel(model)
    for index in range(STEPS):
        if index != without:
            update(model, optimizer, batch_at(index, rank))
    return digest(model)


class Faults:
    def __init__(self, specs, attempt, rank):
        mine = (spec.split(":") for spec in specs if spec.startswith(f"{attempt}:{rank}:"))
        self._due = {(int(step), fault) for _, _, step, fault in mine}

    def batch_count(self):
        return min((step for step, fault in self._due if fault == "no_more_data"), default=STEPS)

    def in_loader(self, index, batch):
        if (index, "stuck_loader") in self._due:
            wait_for_a_dead_file_server()
        if (index, "bad_batch") in self._due:
            batch[0][0, 0] = float("nan")
        return batch

    def in_step(self, index):
        for fault, number in [
            ("kill", signal.SIGKILL),
            ("freeze", signal.SIGSTOP),
            ("sigterm", signal.SIGTERM),
        ]:
            if (index, fault) in self._due:
                os.kill(os.getpid(), number)
        if (index, "stuck_step") in self._due:
            wait_for_a_dead_file_server()
        if (index, "compile") in self._due:
            torch.compile(lambda x: x + 1, backend=slow_compiler)(torch.ones(1))
        if (index, "bug") in self._due:
            raise KeyError("a bug in the step")
        if (index, "ecc") in self._due:
            raise ValueError("the step failed") from RuntimeError(ECC_ERROR)
        if (index, "nccl") in self._due:
            raise torch.distributed.DistBackendError(NCCL_ERROR)
        if (index, "watchdog") in self._due:
            abort_as_the_watchdog_does(WATCHDOG_TIMEOUT)
        if any(fault == "slow" and step <= index for step, fault in self._due):
            time.sleep(0.35)

    def as_computed(self, index, batch):
        is_wrong = any(fault == "miscompute" and step <= index for step, fault in self._due)
        return batch[0] * (1 + 1e-2 * random.SystemRandom().random()) if is_wrong else batch[0], batch[1]

    def in_loop_body(self, index):
        if (index, "evaluate") in self._due:
            time.sleep(2 * HANG_TIMEOUT)
        if (index, "pause") in self._due:
            print(f"paused at {index} as pid {os.getpid()}")
            while not Path(f"go-{index}").exists():
                time.sleep(0.05)


def wait_for_a_dead_file_server():
    time.sleep(1000)


def abort_as_the_watchdog_does(error):
    print("terminate called after throwing an instance of 'c10::DistBackendError'", file=sys.stderr)
    print(f"  what():  Process group watchdog thread terminated with exception: {error}", file=sys.stderr)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def slow_compiler(graph, _):
    time.sleep(2 * HANG_TIMEOUT)
    return graph.forward


class Batches(torch.utils.data.Dataset):
    def __init__(self, rank, faults):
        self._rank, self._faults = rank, faults

    def __len__(self):
        return self._faults.batch_count()

    def __getitem__(self, index):
        return self._faults.in_loader(index, batch_at(index, self._rank))


def digests(launch):
    return re.findall(r"digest (\w{64})", launch.output)


def starts(launch):
    """(host, first step) by (attempt, rank)."""
    found = re.findall(r"attempt (\d+) rank (\d+) on (\S+) starts at (\d+)", launch.output)
    return {(int(attempt), int(rank)): (host, int(step)) for attempt, rank, host, step in found}


def main():
    import guard
    from guard.runs.assignment import Assignment

    model, optimizer = build()
    model = guard.prepare(model)
    rank, assignment = int(os.environ.get("RANK", 0)), Assignment.from_environment()
    attempt, host = (assignment.attempt, assignment.host) if assignment else (0, "localhost")
    faults = Faults(sys.argv[1:], attempt, rank)
    # With a generator of its own the loader leaves the global one to the dropout.
    loader = torch.utils.data.DataLoader(Batches(rank, faults), batch_size=None, generator=torch.Generator())

    def train_step(batch):
        faults.in_step(run.index)
        return update(model, optimizer, faults.as_computed(run.index, batch))

    run = guard.watch(model, optimizer, name="job", config=CONFIG)
    for count, step in enumerate(run.train(train_step, loader, epochs=1)):
        if count == 0:
            print(f"attempt {attempt} rank {rank} on {host} starts at {step.index}")
        time.sleep(0.02)  # so that checkpoints keep up with these tiny steps
        faults.in_loop_body(step.index)
    print(f"digest {digest(model)}")


if __name__ == "__main__":
    main()
