"""A job for Slurm. Its first start dawdles from step 10 on, so that only a requeue sees the end."""

import os
import sys
import time
from pathlib import Path

import torch.distributed as dist

import guard
from tests.support.training import Job, assert_same_bits, batches

STEPS = int(sys.argv[1])
job = Job(wrap=guard.prepare)
data, first = batches(STEPS, seed=dist.get_rank()), None
for step in guard.watch(*job.objects).train(job.step, data):
    first = step.index if first is None else first
    if step.index >= 10 and "SLURM_RESTART_COUNT" not in os.environ:
        Path("training").touch()
        time.sleep(0.5)
assert_same_bits(job.bits(), Job().plain(data))
Path(f"rank-{dist.get_rank()}-of-{dist.get_world_size()}").write_text(str(first))
dist.destroy_process_group()
