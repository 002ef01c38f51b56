"""The guard's cost per step on a model so small that nothing hides it, and its memory over a long run.

Usage: python benchmarks/fixed_cost.py [LONG_RUN_STEPS]
"""

import itertools
import os
import sys
import tempfile
import time

import psutil
import torch
from torch import nn

import guard
from guard_agents.tensors.norms import norms
from guard_agents.tensors.rng import CPU, RngState

TURN = 50


def tiny_job(tensors: int):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.LayerNorm(8) if n % 2 else nn.Linear(8, 8) for n in range(tensors // 2)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step(batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step, list(torch.randn(1000, 32, 8))


def least_guard(tensors: int):
    """What any guard needs to veto and undo a step: gradient norms, and one copy of the generators."""
    model, optimizer, step, data = tiny_job(tensors)
    parameters = list(model.parameters())

    def read(*_) -> None:
        norms([each.grad for each in parameters], CPU).tolist()

    optimizer.register_step_pre_hook(read)
    for batch in itertools.cycle(data):
        RngState.capture(CPU)
        yield step(batch).item()


def cost_per_step(tensors: int, steps: int, folder: str) -> None:
    """The loops take turns, each on a model of its own. The guard's threads share their one core."""
    *_, plain_step, data = tiny_job(tensors)
    plain = (plain_step(batch).item() for batch in itertools.cycle(data))
    *watched, step, data = tiny_job(tensors)
    run = guard.watch(*watched, dir=folder)
    guarded = run.train(step, data, steps=steps + TURN)
    seconds = {plain: 0.0, least_guard(tensors): 0.0, guarded: 0.0}
    for turn in range(steps // TURN + 1):
        for loop in seconds:
            started = time.perf_counter()
            for _ in range(TURN):
                next(loop)
            seconds[loop] += time.perf_counter() - started if turn else 0
    guarded.close()
    without, least, within = (1e3 * total / steps for total in seconds.values())
    print(
        f"{tensors} tensors: {without:.2f} ms plain, {within - without:+.2f} ms guarded "
        f"({within / without - 1:.2f}x the plain step); norms and generators alone {least - without:+.2f} ms "
        f"({least / without - 1:.2f}x)"
    )


def memory_over(steps: int, folder: str) -> None:
    *watched, step, data = tiny_job(10)
    sizes = [
        f"{psutil.Process().memory_info().rss / 2**20:.0f}"
        for each in guard.watch(*watched, dir=folder).train(step, data, steps=steps)
        if (each.index + 1) % (steps // 10) == 0
    ]
    print(f"resident MiB, coordinator included, at each tenth of {steps:,} steps: {' '.join(sizes)}")


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        cost_per_step(50, 5000, scratch)
        cost_per_step(500, 1000, scratch)
        memory_over(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000, scratch)
