"""A job whose rank 0 freezes, and with it the embedded coordinator, still says that it hangs."""

import io
import logging
import os
import signal

import pytest
import torch.distributed as dist

import guard
from tests.support.ranks import on_ranks
from tests.support.training import Job, batches

pytestmark = pytest.mark.slow


class ThawsOnceTold(logging.StreamHandler):
    def __init__(self, pid):
        super().__init__(io.StringIO())
        self.pid = pid

    def emit(self, record):
        super().emit(record)
        if "hangs" in record.getMessage():
            os.kill(self.pid, signal.SIGCONT)


def test_rank_1_names_a_frozen_rank_0(tmp_path):
    def train(rank):
        pids = [os.getpid()]
        dist.broadcast_object_list(pids)
        handler = ThawsOnceTold(pids[0])
        logging.getLogger("guard").addHandler(handler)
        job = Job()
        run = guard.watch(*job.objects, dir=tmp_path, config={"hang_timeout": 3})
        for step in run.train(job.step, batches(12, seed=rank)):
            if rank == 0 and step.index == 5:
                os.kill(os.getpid(), signal.SIGSTOP)
        return handler.stream.getvalue()

    printed = on_ranks(2, train)[1]
    assert "step 6: the job hangs: rank 0" in printed and "rank 1 waits at" in printed
