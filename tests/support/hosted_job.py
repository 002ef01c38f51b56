"""Trains replicas with the guard's default settings, and logs to a file, which a cut-off host reaches too.

Usage: hosted_job.py STEPS
"""

import socket
import sys
from functools import partial
from pathlib import Path

import torch.distributed as dist

from tests.support.killed_job import build, digest

PAUSE_SECONDS = 0.15
"""Before the backward pass and again after it, when the survivors can no longer be kept from updating."""


def main(steps):
    import guard

    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def note(text):
        with Path("events").open("a") as events:
            events.write(f"rank {rank} on {socket.gethostname()} {text}\n")

    objects, loader, step = build(rank, "replicas")
    run = guard.watch(*objects, name="job")
    note(f"starts at {run.index}")
    for done in run.train(partial(step, pause=PAUSE_SECONDS), loader, steps=int(steps)):
        note(f"trained {done.index}")
    note(f"ends with {digest(objects[0])}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
