"""Ranks are killed from outside at random moments, and a node is taken away."""

import os
import random
import re
import signal
import sys
import time

import psutil
import pytest

from tests.support import killed_job
from tests.support.launching import Launch, node_of
from tests.support.ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

JOB = killed_job.__file__
STEP_SECONDS = 0.07


def assert_nothing_was_lost(launch, layout, steps, starts):
    ends = dict(re.findall(r"rank (\d) ends with (\w+)", launch.output))
    assert [ends["0"], ends["1"]] == on_ranks(2, killed_job.plain_digest, layout, steps)
    furthest, repeats = -1, []
    for began, trained in re.findall(r"rank 0 as pid \d+ starts at (\d+)|trained (\d+)", launch.output):
        repeats += [furthest + 1 - int(began)] if began else []
        furthest = max(furthest, int(trained or -1))
    assert len(repeats) == starts
    assert max(repeats) <= 1, repeats


@pytest.mark.extra
@pytest.mark.parametrize("layout", ["replicas", "shards"])
def test_thirty_kills_and_a_lost_node_cost_one_step_each_at_most(cluster, on_cluster, layout):
    luck, kills, steps = random.Random(layout), 30, 300
    first, second = cluster.worker_nodes
    for node in (first, second):  # so that each rank has a node of its own
        cluster.remove_node(node, allow_graceful=False)
    nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
    cluster.wait_for_nodes()
    with on_cluster("--workers", 2, JOB, layout, steps) as launch:
        for kill in range(kills + 1):
            started = [launch.await_line("starts at").split() for _ in range(2)]
            victim = psutil.Process(int(sorted(started)[luck.randrange(2)][4]))
            for _ in range(luck.randint(2, 8)):
                launch.await_line("trained")
            time.sleep(luck.uniform(0, STEP_SECONDS))
            if kill == kills // 2:
                nodes.remove(lost := node_of(cluster, victim))
                for process in psutil.Process(lost.all_processes["raylet"][0].process.pid).children(True):
                    process.kill()
                cluster.remove_node(lost, allow_graceful=False)
                nodes.append(cluster.add_node(num_cpus=1))
            else:
                victim.send_signal(signal.SIGKILL)
        assert launch.finish() == 0
    assert_nothing_was_lost(launch, layout, steps, starts=kills + 2)


def test_under_torchrun_survivors_save_to_storage(tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
    ]
    command, output = (
        [*torchrun, "--master-port", 20000 + os.getpid() % 10000, JOB, "replicas", 30, "0:20"],
        "",
    )
    for status in (1, 0):
        with Launch(command, tmp_path, GLOO_SOCKET_IFNAME="lo") as launch:
            assert launch.finish() == status
        assert (tmp_path / "runs/job/rescue").exists() == bool(status)
        output += launch.output
    launch.output = output
    assert_nothing_was_lost(launch, "replicas", 30, starts=2)
