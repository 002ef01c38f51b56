"""The script that `guard run` launches is also guarded under plain python and under torchrun."""

import sys

import pytest

from tests.support import faulty_job
from tests.support.faulty_job import digests, starts
from tests.support.launching import Launch, incidents_of, without_a_network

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
