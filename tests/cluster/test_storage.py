"""Where a whole job keeps its run."""

import pytest

from tests.support import faulty_job
from tests.support.faulty_job import digests, starts
from tests.support.launching import guard_run, incidents_of

pytestmark = pytest.mark.slow


def test_a_run_in_a_bucket_outlives_a_kill_and_an_outage(s3, relay, plain_digest, tmp_path):
    faults = ["0:1:17:kill", "1:0:27:pause", "1:0:36:pause"]
    with guard_run(
        "--workers", 2, "--dir", "s3://runs", faulty_job.__file__, *faults, cwd=tmp_path
    ) as launch:
        for step, allowance in [(27, 0), (36, float("inf"))]:
            launch.await_line("paused at")
            relay.allowance = allowance
            (tmp_path / f"go-{step}").touch()
        assert launch.finish() == 0
    assert digests(launch) == [plain_digest(2)] * 2
    assert starts(launch)[1, 0][1] > 0
    assert {each["kind"] for each in incidents_of("s3://runs")} >= {"worker_lost", "checkpoint_failed"}
    assert s3.glob(f"runs/job/checkpoints/step-{faulty_job.STEPS:08}*")
    assert not (tmp_path / "runs").exists()


@pytest.mark.extra
def test_a_folder_that_the_workers_do_not_share_is_refused_at_the_start(on_cluster, tmp_path):
    script = "import os, torch, guard\nguard.watch(torch.nn.Linear(1, 1), dir='disk-' + os.environ['RANK'])"
    (tmp_path / "train.py").write_text(script)
    with on_cluster("--workers", 2, "train.py") as launch:
        assert launch.finish() == 2
    assert launch.output.count("the workers do not share") == 1
    assert "rank 1 on" in launch.output
