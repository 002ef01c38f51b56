"""A job that hangs before its first update is told so, and one that starts slowly is not."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.support.training import batches, mlp, mse
from tests.support.unedited import exec_script

CONFIG = {"hang_timeout": 2}


def starting_with(preparation):
    def script():
        model = DistributedDataParallel(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        if dist.get_rank() == 1:
            preparation()
        dist.barrier()
        time.sleep(0.5)
        for batch in batches(3):
            mse(model, batch).backward()
            optimizer.step()

    return script


def compute():
    until = time.monotonic() + 6
    while time.monotonic() < until:
        torch.ones(8).sum()


def test_a_rank_that_sleeps_while_the_others_wait_is_named(tmp_path):
    printed = exec_script(starting_with(lambda: time.sleep(8)), tmp_path, ranks=2, config=CONFIG).stderr
    assert printed.count("The job may be hung: before the first update, rank 1 showed no sign of work") == 1
    assert "in a collective" in printed and "is over" in printed


def test_a_rank_at_work_excuses_those_that_wait(tmp_path):
    printed = exec_script(starting_with(compute), tmp_path, ranks=2, config=CONFIG).stderr
    assert "before the first update" not in printed
