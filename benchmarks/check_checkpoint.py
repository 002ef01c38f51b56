"""`guard check` beside torch.load plus isfinite, and the stall of a durable checkpoint beside its peers.

Needs about 6 GB of disk and 8 GB of memory. Usage: python benchmarks/check_checkpoint.py [check] [stall]
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from guard_agents.checkpoints.store import CheckpointStore
from guard_agents.restore.host_copy import copy_to_host, host_copy, size_of

REPEATS = 3
BLOCK = {"qkv": (3072, 1024), "out": (1024, 1024), "up": (4096, 1024), "down": (1024, 4096)}
LOAD_AND_TEST = """
import sys, torch
assert all(tensor.isfinite().all() for tensor in torch.load(sys.argv[1]).values())
"""
# From a small process, because a child starts with its parent's peak memory.
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def transformer_weights(gigabytes: float) -> dict[str, torch.Tensor]:
    """Shaped like GPT-2 medium: a 206 MB embedding, then as many blocks as it takes."""
    weights = {"embedding.weight": torch.randn(50257, 1024)}
    while size_of(weights) < gigabytes * 1e9:
        block = f"blocks.{len(weights) // 8}"
        for name, shape in BLOCK.items():
            weights[f"{block}.{name}.weight"] = torch.randn(shape)
            weights[f"{block}.{name}.bias"] = torch.randn(shape[0])
    return weights


def seconds_and_peak(*arguments: object) -> tuple[float, float]:
    command = [sys.executable, "-c", MEASURE, sys.executable, *map(str, arguments)]
    seconds, peak = subprocess.run(command, check=True, capture_output=True).stdout.split()
    return float(seconds), float(peak)


def bench_check(folder: Path) -> None:
    file = folder / "model.pt"
    torch.save(transformer_weights(2), file)
    commands = {
        "torch.load + isfinite": ("-c", LOAD_AND_TEST, file),
        "guard check": ("-m", "guard", "check", file),
    }
    runs = [{name: seconds_and_peak(*command) for name, command in commands.items()} for _ in range(REPEATS)]
    medians = {name: [statistics.median(run[name][n] for run in runs) for n in (0, 1)] for name in commands}
    base_seconds, base_peak = medians["torch.load + isfinite"]
    print(f"A {file.stat().st_size / 1e9:.1f} GB torch.save file in the page cache, whole process:")
    for name, (seconds, peak) in medians.items():
        ratios = f"{seconds / base_seconds:.2f}x the time, {peak / base_peak:.2f}x the memory"
        print(f"  {name:<24}{seconds:6.2f} s {peak / 1e6:6.0f} MB   {ratios}")
    file.unlink()


def time_of(work) -> tuple[float, object]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def pace_until(is_done) -> tuple[float, int]:
    """Runs a stand-in for training, which takes and drops the GIL as a real step does."""
    matrix, steps, started = torch.randn(128, 128), 0, time.perf_counter()
    while not is_done():
        torch.tanh(matrix @ matrix)
        steps += 1
    return time.perf_counter() - started, steps


def stall_and_total(save) -> tuple[float, float]:
    """How long the call blocks, and that plus the training time lost while its background work runs."""
    until = time.perf_counter() + 1
    quiet_seconds, quiet_steps = pace_until(lambda: time.perf_counter() > until)
    stall, future = time_of(save)
    if future is None:
        return stall, stall
    seconds, steps = pace_until(future.done)
    future.result()
    return stall, stall + max(0, seconds - steps * quiet_seconds / quiet_steps)


def bench_stall(folder: Path) -> None:
    weights = transformer_weights(1)
    tree, copies = {"models": {"model": weights}}, [tensor.clone() for tensor in weights.values()]
    spare: list[torch.Tensor] = []
    store = CheckpointStore(str(folder / "guard"), keep=1, group=None, on_report=lambda _: None)

    def copy() -> None:
        torch._foreach_copy_(copies, list(weights.values()))

    def guarded():
        snapshot = copy_to_host(list(weights.values()), spare)
        spare.extend(snapshot.values())
        return store.save(host_copy(tree, snapshot), step=0, revision=0)

    savers = {
        "copy into used memory": copy,
        "torch.save": lambda: torch.save(weights, folder / "model.pt"),
        "dcp.async_save": lambda: dcp.async_save(weights, checkpoint_id=folder / "dcp"),
        "guard": guarded,
    }
    first, _ = stall_and_total(guarded)
    fresh_copy, _ = time_of(lambda: [tensor.clone() for tensor in weights.values()])
    runs = []
    for _ in range(REPEATS):
        runs.append({name: stall_and_total(save) for name, save in savers.items()})
        shutil.rmtree(folder / "dcp")
    store.close()
    medians = {name: [statistics.median(run[name][n] for run in runs) for n in (0, 1)] for name in savers}
    base = medians["copy into used memory"][0]
    print(f"A {size_of(tree) / 1e9:.1f} GB checkpoint: the stall, and all the training time lost to it:")
    for name, (stall, total) in medians.items():
        print(f"  {name:<24}{stall:6.2f} s {stall / base:6.2f}x the copy {total:8.2f} s {total / base:6.2f}x")
    print(f"  The guard's first one stalls {first:.2f} s, {first / fresh_copy:.2f}x a copy into new memory.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    for name in sys.argv[1:] or ["check", "stall"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"check": bench_check, "stall": bench_stall}[name](Path(scratch))
