"""The training thread can be reached while it waits for a rank that does not come."""

import math
import signal
import threading

import pytest
import torch

from guard_agents.comm import collectives, rank_tree
from guard_agents.comm.collectives import Collectives
from guard_agents.torch_internals.distributed import default_store
from tests.support.ranks import on_ranks


def wait_for_a_late_rank(rank):
    ranks, store = Collectives(torch.device("cpu")), default_store()
    if rank == 1:
        store.wait(["handled"])
    else:
        signal.signal(signal.SIGUSR1, lambda *_: store.set("handled", ""))
        threading.Timer(0.2, signal.raise_signal, [signal.SIGUSR1]).start()
    return ranks.sum([rank + 1])


def test_a_signal_handler_runs_during_a_wait():
    assert on_ranks(2, wait_for_a_late_rank) == [[3.0]] * 2


def sum_along_a_tree(rank):
    collectives._MOST_RANKS_IN_A_RING, rank_tree.RANKS_PER_NODE = 2, 2
    ranks = Collectives(torch.device("cuda"))
    total, flags, unknown = ranks.sum([rank + 0.5, rank > 0, math.nan if rank == 2 else 0.0])
    return total, flags, math.isnan(unknown)


@pytest.mark.slow
def test_many_gpu_ranks_sum_along_a_tree():
    assert on_ranks(3, sum_along_a_tree) == [(4.5, 2.0, True)] * 3
