"""An embedded coordinator hears ranks on other nodes, though they cannot reach it."""

import socket

import pytest

from guard.coordinator.history import load_history
from tests.support.coordinators import eventually
from tests.support.ranks import on_ranks
from tests.support.training import Job, batches, mlp


def hangs(dir):
    return [each for each in load_history(dir, "job").incidents if each.kind == "hang"]


def train_on_own_node(rank, dir, culprit):
    socket.gethostname = lambda: f"node{rank}"
    job = Job(mlp)

    def hang_until_it_is_reported():
        if rank == culprit and job.run.index == 5:
            eventually(lambda: hangs(dir), 60)

    job.before_update = hang_until_it_is_reported
    job.guarded(dir, batches(10, seed=rank), {"hang_timeout": 3})


@pytest.mark.parametrize("culprit", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_the_hung_rank_is_blamed_with_its_stack(tmp_path, culprit):
    on_ranks(2, train_on_own_node, tmp_path, culprit)
    [hang] = hangs(tmp_path)
    assert (hang.rank, hang.host) == (culprit, f"node{culprit}")
    assert "hang_until_it_is_reported" in hang.message
