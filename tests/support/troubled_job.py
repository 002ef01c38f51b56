"""A pruned job with a GradScaler that meets a bad batch, diverges, and halts on data that stays corrupt.

Usage: troubled_job.py [SECONDS_PER_STEP]
"""

import sys
import time
from collections import OrderedDict

import torch
from torch import nn

STEPS = 560
BAD_BATCH = 70
CORRUPT_FROM = 480
CONFIG = {
    "checkpoint": {"every": 60},
    "hang_timeout": 8,
    "pruning": {"final_sparsity": 0.3, "end_step": 40, "frequency": 10},
}


def batches():
    generator = torch.Generator().manual_seed(0)
    truth = torch.randn(8, 1, generator=generator) / 8**0.5
    for index in range(STEPS):
        inputs = torch.randn(64, 8, generator=generator)
        targets = inputs @ truth + 0.1 * torch.randn(64, 1, generator=generator)
        if index == BAD_BATCH or index >= CORRUPT_FROM:
            inputs[3, 5] = float("nan")
        yield inputs, targets


def too_steep_a_ramp(step):
    return 1 + 4 * min(max((step - 200) / 40, 0), 1)


def train(pause=0.0, **watch_options):
    import guard

    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict(fc1=nn.Linear(8, 32), act=nn.ReLU(), fc2=nn.Linear(32, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, too_steep_a_ramp)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)

    def train_step(batch):
        time.sleep(pause)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        return loss

    run = guard.watch(model, optimizer, scheduler, scaler, config=CONFIG, **watch_options)
    return run.train(train_step, list(batches()), epochs=1)


if __name__ == "__main__":
    for _ in train(*map(float, sys.argv[1:]), name="troubled"):
        pass
