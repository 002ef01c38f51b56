"""The script that `guard run` launches is also guarded under plain python and under torchrun."""

import os
import re
import sys

import pytest

from tests.support import faulty_job, killed_job
from tests.support.faulty_job import digests, starts
from tests.support.launching import Launch, incidents_of, without_a_network
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow


def test_under_python_a_killed_run_resumes_when_it_is_started_again(plain_digest, tmp_path):
    command = [sys.executable, faulty_job.__file__]
    with Launch([*command, "0:0:17:kill"], tmp_path) as launch:
        assert launch.finish() < 0
    with Launch(command, tmp_path) as launch:
        assert launch.finish() == 0
    assert starts(launch)[0, 0][1] > 0
    assert digests(launch) == [plain_digest(1)]


def test_under_torchrun_a_bad_batch_is_skipped(plain_digest, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command = [*torchrun, "--master-addr", "localhost", "--master-port", 29500, faulty_job.__file__]
    # torchrun's store listens on every interface.
    with without_a_network([*command, "0:1:8:bad_batch"], tmp_path, GLOO_SOCKET_IFNAME="lo") as launch:
        assert launch.finish() == 0
    assert digests(launch) == [plain_digest(2, without=8)] * 2
    assert [(each["rank"], each["actions"]) for each in incidents_of(tmp_path / "runs")] == [(1, ["skip"])]


SHORT_STEPS = """
import os, sys, time, torch, guard
from tests.support import killed_job

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
objects, loader, step = killed_job.build(rank, "replicas")
run = guard.watch(*objects, name="job")
print(f"starts at {run.index}.", flush=True)
for each in run.train(lambda batch: step(batch, pause=0.005), loader, steps=240):
    if sys.argv[1:] == [str(rank)] and each.index == 200:
        os.kill(os.getpid(), 9)
print(f"ends with {killed_job.digest(objects[0])}.", flush=True)
torch.distributed.barrier()
"""


@pytest.mark.parametrize("victim", [0, 1])
def test_under_torchrun_on_one_host_a_death_in_short_steps_goes_back_to_a_copy(tmp_path, victim):
    (tmp_path / "job.py").write_text(SHORT_STEPS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command = [*torchrun, "--master-addr", "localhost", "--master-port", 29500, "job.py"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    with without_a_network([*command, victim], tmp_path, **environment) as launch:
        assert launch.finish() != 0
    with without_a_network(command, tmp_path, **environment) as launch:
        assert launch.finish() == 0
    assert min(map(int, re.findall(r"starts at (\d+)", launch.output))) > 100
    expected = on_ranks(2, killed_job.plain_digest, "replicas", 240)
    assert sorted(re.findall(r"ends with (\w+)", launch.output)) == sorted(expected)
