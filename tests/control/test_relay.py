"""Ranks whose heartbeats another carries: to an embedded coordinator, or in a large job."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from guard.coordinator.history import load_history
from guard.wire.client import Client
from guard.wire.endpoint import Endpoint
from guard.wire.messages import RunQuery
from guard.wire.methods import STATUS
from guard_agents.comm.collectives import Collectives
from guard_agents.comm.meetings import meet
from guard_agents.control import relay
from guard_agents.control.heartbeat import Heartbeat
from tests.support.coordinators import Served, eventually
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


def test_a_stack_keeps_the_scripts_line_however_deep_the_library_is():
    heartbeat, stacks = Heartbeat(Collectives(torch.device("cpu")), hang_timeout=0.0), []
    model = torch.nn.Identity()
    model.register_forward_hook(lambda *_: stacks.append(heartbeat.pulse().stack))
    for _ in range(10):
        model = torch.nn.Sequential(model)
    model("the script's line")
    assert "the script's line" in stacks[0]


def test_only_a_large_job_has_a_carrier_on_each_host():
    small, large = ["a", "b"] * 32, ["a", "b"] * 33
    assert relay.carriers(small, embedded=False) == list(range(64))
    assert relay.carriers(small, embedded=True)[:4] == [0, 0, 2, 0]
    assert relay.carriers(large, embedded=False) == [0, 1] * 33
    assert relay.carriers(large, embedded=True) == [0] * 66


@pytest.fixture
def served(tmp_path, monkeypatch):
    with Served(tmp_path / "coordinator") as served:
        monkeypatch.setenv("GUARD_ADDRESS", served.address)
        yield served


def large_job(rank):
    """Two ranks on each host."""
    socket.gethostname, relay.MOST_DIRECT_RANKS = lambda: f"node{rank // 2}", 2
    return Job(mlp)


def ask(method, request):
    with Client(Endpoint.from_environment(os.environ["GUARD_ADDRESS"])) as client:
        return client.call(method, request, 30)


def ranks_heard():
    return ask(STATUS, RunQuery(name="job")).runs[0].ranks


def count_calls_until_all_are_heard(rank, dir):
    job, calls, call = large_job(rank), [], Client.call
    Client.call = lambda self, method, *rest: calls.append(method.name) or call(self, method, *rest)

    def wait():
        if rank == 0 and job.run.index == 2:
            eventually(lambda: len(ranks_heard()) == 4)

    job.before_update = wait
    job.guarded(dir, batches(4, seed=rank), {"hang_timeout": 24})
    return calls.count("Sync")


@pytest.mark.slow
def test_carried_ranks_are_heard_from_start_to_end_and_make_no_call(tmp_path, served):
    calls = on_ranks(4, count_calls_until_all_are_heard, tmp_path)
    assert calls[0] and calls[2] and not calls[3]
    assert ranks_heard() == ()


def freeze(rank, dir, frozen):
    job = large_job(rank)

    def freeze_until_it_is_reported():
        if job.run.index == 2:
            eventually(lambda: len(ranks_heard()) == 4)
        if job.run.index == 5 and rank in frozen:
            (dir / f"{os.getpid()}.frozen").touch()
            os.kill(os.getpid(), signal.SIGSTOP)

    job.before_update = freeze_until_it_is_reported
    job.guarded(dir, batches(8, seed=rank), {"hang_timeout": 6})


@pytest.mark.slow
@pytest.mark.extra
@pytest.mark.parametrize("frozen", [[2], [3], [0], [2, 3]], ids=["carrier", "carried", "rank 0", "host"])
def test_a_frozen_rank_of_a_large_job_is_blamed_and_not_those_it_carried(tmp_path, served, frozen):
    def thaw():
        try:
            eventually(lambda: list(tmp_path.glob("*.frozen")), 90)
            eventually(lambda: time.sleep(0.2) or hangs(tmp_path))
        finally:
            for file in tmp_path.glob("*.frozen"):
                os.kill(int(file.stem), signal.SIGCONT)

    with ThreadPoolExecutor() as pool:
        thawed = pool.submit(thaw)
        on_ranks(4, freeze, tmp_path, frozen)
        thawed.result()
    [hang] = hangs(tmp_path)
    assert (hang.rank, hang.host) == (frozen[0], f"node{frozen[0] // 2}")
    assert "no heartbeat" in hang.message and ("is unknown: 3" in hang.message) == (len(frozen) == 2)


def test_a_long_wait_is_told_with_the_flight_recorders_collective(monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100")

    def scenario(rank):
        if not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"):
            return None
        heartbeat = Heartbeat(Collectives(torch.device("cpu")), hang_timeout=0.0)
        work = dist.all_reduce(torch.ones(1), async_op=True) if rank == 0 else None
        # The recorder marks the heartbeat's own set-up as finished only a little after it has returned.
        for _ in range(200):
            stack = heartbeat.pulse().stack
            if "gloo:all_gather" not in stack:
                break
            time.sleep(0.05)
        meet("looked", 2, 30)
        work.wait() if work else dist.all_reduce(torch.ones(1))
        return stack

    waiting, late = on_ranks(2, scenario)
    if waiting is None:
        pytest.skip("this torch has no flight recorder for gloo")
    assert "oldest unfinished collective: gloo:all_reduce" in waiting
    assert "unfinished collective" not in late
