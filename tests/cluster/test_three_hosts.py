"""One of three hosts loses power and another is partitioned, with default settings and busy CPUs."""

import contextlib
import random
import re
import signal
import sys
import time

import pytest

from tests.support import hosted_job, killed_job
from tests.support.hosts import busy_cpus, terminate, three_hosts
from tests.support.ranks import on_ranks

MOST_SECONDS = 1200
pytestmark = [pytest.mark.slow, pytest.mark.extra, pytest.mark.timeout(MOST_SECONDS)]

STEPS = 70
JOB = [hosted_job.__file__, STEPS]
RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
ONE_WORKER = ["--num-cpus=1", "--object-store-memory=100000000"]


@pytest.fixture
def hosts(tmp_path):
    with three_hosts(tmp_path / "disks") as hosts, busy_cpus(MOST_SECONDS):
        yield hosts


@pytest.fixture
def storage(tmp_path):
    """The folder that all hosts share."""
    folder = tmp_path / "storage"
    folder.mkdir()
    (folder / "events").touch()
    return folder


def await_any_moment_after(step, storage, launch):
    while f"trained {step}\n" not in (storage / "events").read_text():
        assert launch.process.poll() is None, launch.finish()
        time.sleep(0.05)
    time.sleep(random.uniform(0, 2 * hosted_job.PAUSE_SECONDS))


def assert_each_fault_cost_one_step_at_most(storage):
    events = (storage / "events").read_text()
    furthest = -1
    repeats = []
    for began, trained in re.findall(r"rank 0 on \w starts at (\d+)|trained (\d+)", events):
        if began:
            repeats.append(furthest + 1 - int(began))
        else:
            furthest = max(furthest, int(trained))
    print(f"steps trained again at each start: {repeats}")
    assert len(repeats) >= 3
    assert max(repeats) <= 1
    assert sum(repeats) <= 2
    assert not (storage / "runs/job/rescue").exists()
    ends = dict(re.findall(r"rank (\d) on \w ends with (\w+)", events))
    assert [ends[rank] for rank in "012"] == on_ranks(3, killed_job.plain_digest, "replicas", STEPS)


@pytest.fixture
def start(storage):
    """Gives a function that starts a command on a host."""
    with contextlib.ExitStack() as stack:
        yield lambda host, command: stack.enter_context(host.launch(command, storage))


def test_under_guard_run(hosts, storage, start):
    head, second, third = hosts
    address = f"{head.address}:6379"
    guard_run = [sys.executable, "-m", "guard", "run", "--ray-address", address, "--workers", 3, *JOB]

    def start_ray(host):
        role = ["--head", "--include-dashboard=false"] if host is head else [f"--address={address}"]
        node = start(host, [*RAY, *ONE_WORKER, f"--node-ip-address={host.address}", *role])
        node.await_line("Ray runtime started")
        return node

    *_, third_node = map(start_ray, hosts)
    launch = start(head, guard_run)
    await_any_moment_after(20, storage, launch)
    second.cut_power()
    launch.await_line("waiting up to 300 s for another node")
    second.power_on()
    start_ray(second)

    await_any_moment_after(45, storage, launch)
    third.partition()
    launch.await_line("waiting up to 300 s for another node")
    terminate(launch)  # this time none comes before the job is ended
    assert launch.finish() == 128 + signal.SIGTERM
    third.reconnect()
    third_node.finish()  # Ray does not take back a node that it has given up
    start_ray(third)

    assert start(head, guard_run).finish() == 0
    assert_each_fault_cost_one_step_at_most(storage)


def test_under_torchrun(hosts, storage, start):
    """torchrun notices no silent host, so the test ends the job and starts it again, as a scheduler does."""
    first, _, third = hosts

    def start_job(port):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=3", "--nproc-per-node=1"]
        torchrun += [f"--master-addr={first.address}", f"--master-port={port}"]
        return [start(host, [*torchrun, f"--node-rank={rank}", *JOB]) for rank, host in enumerate(hosts)]

    def end_job(agents):
        for agent in agents:
            terminate(agent)
        for agent in agents:
            agent.finish()

    agents = start_job(29500)
    await_any_moment_after(20, storage, agents[0])
    first.cut_power()  # with torchrun's store, the coordinator and the lease on the run
    end_job(agents[1:])
    first.power_on()

    agents = start_job(29501)
    await_any_moment_after(45, storage, agents[0])
    third.partition()
    while not any((storage / "runs/job/rescue").glob("step-4*")):  # the survivors need no signal
        time.sleep(0.5)
    end_job(agents)
    third.reconnect()

    assert [agent.finish() for agent in start_job(29502)] == [0, 0, 0]
    assert_each_fault_cost_one_step_at_most(storage)
