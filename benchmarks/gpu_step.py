"""What the guard adds to a step of GPT-2 124M on one GPU, beside a plain loop that never reads its loss.

Each variant is a process of its own, and the plain loop runs first and last to show the drift. The model
has random weights, and trains in bf16 with fused AdamW on 8 x 1,024 tokens. The first steps are not timed.

Usage: python benchmarks/gpu_step.py [--steps N] [--tiny]
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from guard.demo.gpt import GPT, load_text

GPT2 = {"width": 768, "layers": 12, "heads": 12, "context": 1024, "vocabulary": 50304}
TINY = {"width": 16, "layers": 1, "heads": 2, "context": 8, "vocabulary": 128}
ROWS = 8
UNTIMED_STEPS = 80
"""The guard reads more in its first steps."""
TARGET = 0.01


def seconds_per_step(loop: str, shape: dict[str, int], steps: int) -> float:
    torch.manual_seed(0)
    model = GPT(**shape).cuda()
    model.head.weight = model.tokens.weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=UNTIMED_STEPS)
    text, length = load_text(), shape["context"] + 1
    starts = torch.randint(len(text) - length, (UNTIMED_STEPS + steps, ROWS, 1))
    batches = list(text[starts + torch.arange(length)].pin_memory())

    def step(batch: torch.Tensor) -> torch.Tensor:
        batch = batch.cuda(non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        return loss

    def time_after(count: int) -> float:
        for _ in itertools.islice(training, count):
            pass
        torch.cuda.synchronize()
        return time.perf_counter()

    if loop == "watched":
        import guard

        training = guard.watch(model, optimizer, scheduler).train(step, batches)
    else:
        training = map(step, batches)
    start = time_after(UNTIMED_STEPS)
    end = time_after(steps)
    time_after(1)  # the run ends, and saves
    return (end - start) / steps


def measure(launcher: list[str], loop: str) -> float:
    command = [*launcher, sys.executable, str(Path(__file__).resolve()), "--loop", loop, *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        return float(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="how many are timed")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, only to see that this script runs")
    parser.add_argument("--loop", choices=["plain", "watched"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.loop:
        print(seconds_per_step(options.loop, TINY if options.tiny else GPT2, options.steps))
        return
    model = "A tiny model, whose times mean nothing," if options.tiny else "GPT-2 124M"
    print(
        f"{model} on {torch.cuda.get_device_name()}, torch {torch.__version__}. The target is {TARGET:+.0%}."
    )
    plain = measure([], "plain")
    print(f"  {'plain loop':17} {1e3 * plain:7.2f} ms", flush=True)
    variants = [
        ("guard.watch", [], "watched"),
        ("guard exec", [sys.executable, "-m", "guard", "exec", "--"], "plain"),
        ("plain loop again", [], "plain"),
    ]
    for name, launcher, loop in variants:
        seconds = measure(launcher, loop)
        print(f"  {name:17} {1e3 * seconds:7.2f} ms  {seconds / plain - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main()
