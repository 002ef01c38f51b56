"""A job with buffers, dropout and a shuffled loader, which logs each step and can be killed from outside.

Usage: killed_job.py LAYOUT STEPS [RANK:STEP]

RANK:STEP has that rank kill itself, once.
"""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset


def build(rank, layout):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))
    if layout == "shards":
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)
    torch.manual_seed(1 + rank)
    inputs = torch.randn(800, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), 16, shuffle=True)

    def step(batch, pause=0.0):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch[0]), batch[1])
        time.sleep(pause)
        loss.backward()
        time.sleep(pause)
        optimizer.step()
        scheduler.step()
        return loss

    return (model, optimizer, scheduler), loader, step


def digest(model):
    tensors = [getattr(each, "to_local", each.detach)().detach() for each in model.state_dict().values()]
    parts = (each.numpy().tobytes() for each in (*tensors, torch.get_rng_state()))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def plain_digest(rank, layout, steps):
    (model, *_), loader, step = build(rank, layout)
    batches = (batch for _ in range(steps) for batch in loader)
    for _ in range(steps):
        step(next(batches))
    return digest(model)


def main(layout, steps, death=None):
    import guard

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    objects, loader, step = build(rank, layout)

    def train_step(batch):
        if death == f"{rank}:{run.index}" and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return step(batch, pause=0.03)

    config = {"checkpoint.every": 10_000, "max_restarts": 100, "failover.time_share": 0.5}
    run = guard.watch(*objects, name="job", config=config)
    print(f"rank {rank} as pid {os.getpid()} starts at {run.index}", flush=True)
    for each in run.train(train_step, loader, steps=int(steps)):
        print(f"rank {rank} trained {each.index}", flush=True)
    print(f"rank {rank} ends with {digest(objects[0])}", flush=True)
    dist.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
