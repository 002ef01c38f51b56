"""Real faults in `guard run` jobs on a Ray cluster of several nodes."""

import signal
import time

import psutil
import pytest
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

from guard.errors import GuardError
from guard.runs.run_folder import RunFolder
from guard.wire.client import Client
from guard.wire.endpoint import Endpoint
from guard.wire.messages import SuperviseRequest
from guard.wire.methods import SUPERVISE
from tests.support import faulty_job
from tests.support.coordinators import Served
from tests.support.faulty_job import digests, starts
from tests.support.launching import assert_all_end, guard_run, incidents_of, node_of, ray_cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # up to four starts of a job, on a busy machine

JOB = faulty_job.__file__


def paused_process(launch):
    return psutil.Process(int(launch.await_line("paused at").split()[-1]))


def drain(cluster, node):
    """As an autoscaler does when the cloud announces that it will take the machine."""
    deadline_ms = int(1000 * (time.time() + 600))
    reason = DRAIN_NODE_REASON_PREEMPTION
    assert GcsClient(cluster.address).drain_node(node.node_id, reason, "spot", deadline_ms)[0]


def assert_needs_tls_and_token(variables):
    def call(token, ca):
        client = Client(Endpoint(variables["GUARD_ADDRESS"], token, ca))
        try:
            client.call(SUPERVISE, SuperviseRequest(job="another", attempt=0), 3)
        finally:
            client.close()

    token, ca = variables["GUARD_TOKEN"], variables["GUARD_TLS_CA"]
    call(token, ca)
    for wrong in [(None, ca), (token, None)]:
        with pytest.raises(GuardError):
            call(*wrong)


def test_three_ranks_end_with_the_same_bits_after_a_kill_and_a_lost_node(
    cluster, on_cluster, plain_digest, tmp_path
):
    """The batch is bad only the first time, so the bits also show that the skip outlives the restart."""
    (tmp_path / "guard.yaml").write_text("failover.time_share: 1")
    faults = ["0:2:16:bad_batch", "0:1:18:kill", "1:2:38:pause"]
    with on_cluster("--workers", 3, "--config", "guard.yaml", JOB, *faults) as launch:
        rank_2 = paused_process(launch)
        variables = rank_2.environ()
        assert_needs_tls_and_token(variables)
        cluster.remove_node(node_of(cluster, rank_2), allow_graceful=False)
        cluster.add_node(num_cpus=2)
        assert launch.finish() == 0
    assert_all_end([rank_2])
    assert digests(launch) == [plain_digest(3, without=16)] * 3
    began = starts(launch)
    assert began[1, 0][1] == 18
    assert began[2, 0][1] in (37, 38)  # lost in the loop's body, so from the last copy that left its node
    skipped, killed, lost = incidents_of(tmp_path / "runs")
    assert (skipped["step"], skipped["rank"], skipped["actions"]) == (16, 2, ["skip"])
    assert (killed["kind"], killed["rank"], killed["host"]) == ("worker_lost", 1, began[0, 1][0])
    assert (lost["kind"], lost["host"]) == ("worker_lost", began[1, 2][0])
    assert killed["actions"] == lost["actions"] == ["restart"]
    assert variables["GUARD_TOKEN"] not in launch.output
    assert "raylet" not in launch.output


def test_hung_ranks_are_blamed_and_their_host_is_left(on_cluster, plain_digest, tmp_path):
    innocent = ["0:0:3:evaluate", "0:1:6:compile"]
    faults = [*innocent, "0:1:12:freeze", "1:0:27:stuck_step", "2:1:42:stuck_loader"]
    (tmp_path / "guard.yaml").write_text(f"hang_timeout: {faulty_job.HANG_TIMEOUT}")
    with on_cluster("--workers", 2, "--config", "guard.yaml", JOB, *faults) as launch:
        assert launch.finish() == 0
    assert digests(launch) == [plain_digest(2)] * 2
    incidents = incidents_of(tmp_path / "runs")
    hangs = [incident for incident in incidents if incident["kind"] == "hang"]
    assert [(hang["rank"], hang["actions"]) for hang in hangs] == [(rank, ["restart"]) for rank in (1, 0, 1)]
    assert hangs[0]["step"] > 6
    assert all("wait_for_a_dead_file_server" in hang["message"] for hang in hangs[1:])
    began = starts(launch)
    assert [incident["host"] for incident in incidents if incident["kind"] == "faulty_host"] == [
        began[0, 0][0]
    ]
    assert began[3, 0][0] != began[0, 0][0]


@pytest.mark.extra
def test_failing_devices_and_links_are_restarted_and_blamed_on_their_hosts(
    on_cluster, plain_digest, tmp_path
):
    with on_cluster("--workers", 2, JOB, "0:1:12:ecc", "1:0:27:watchdog", "2:1:42:nccl") as launch:
        assert launch.finish() == 0
    assert digests(launch) == [plain_digest(2)] * 2
    began = starts(launch)
    lost = [each for each in incidents_of(tmp_path / "runs") if each["kind"] == "worker_lost"]
    assert [(each["rank"], each["host"], each["actions"]) for each in lost] == [
        (rank, began[attempt, rank][0], ["restart"]) for attempt, rank in enumerate([1, 0, 1])
    ]
    for each, text in zip(lost, ["ECC error", "Watchdog caught", "NCCL error"], strict=True):
        assert text in each["message"].splitlines()[0]
    assert began[0, 1][0] not in (began[1, 0][0], began[1, 1][0])


@pytest.mark.extra
def test_a_host_that_computes_wrongly_is_left_and_its_steps_are_trained_again(
    on_cluster, plain_digest, tmp_path
):
    (tmp_path / "guard.yaml").write_text("recompute_every: 10")
    with on_cluster("--workers", 2, "--config", "guard.yaml", JOB, "0:1:23:miscompute") as launch:
        assert launch.finish() == 0
    assert digests(launch) == [plain_digest(2)] * 2
    (incident,), began = incidents_of(tmp_path / "runs"), starts(launch)
    assert (incident["rank"], incident["host"], incident["actions"]) == (
        1,
        began[0, 1][0],
        ["rollback", "restart"],
    )
    assert incident["host"] not in (began[1, 0][0], began[1, 1][0])
    assert began[1, 0][1] <= 20


def test_sigterm_saves_all_ranks_at_one_step(tmp_path):
    """To a worker it means a restart. To every process of the job, as a scheduler sends it, the end."""
    (tmp_path / "guard.yaml").write_text("max_restarts: 0\ncheckpoint.every: 1000")
    arguments = [
        "--workers",
        2,
        "--config",
        "guard.yaml",
        JOB,
        "0:1:12:sigterm",
        "1:0:13:slow",
        "1:0:20:pause",
    ]
    with guard_run(*arguments, cwd=tmp_path) as launch:
        paused_process(launch)
        processes = launch.descendants()
        for process in processes:
            if "guard.launch.script_main" not in process.cmdline():  # these must get it through the launcher
                process.terminate()
        launch.process.terminate()
        (tmp_path / "go-20").touch()
        assert launch.finish() == 128 + signal.SIGTERM
    assert_all_end(processes)
    first, second = (each["step"] for each in incidents_of(tmp_path / "runs") if each["kind"] == "preempted")
    assert starts(launch)[1, 0][1] == starts(launch)[1, 1][1] == first > 11
    assert second > 20
    assert "stopped by SIGTERM" in launch.output


@pytest.mark.extra
def test_a_drained_node_is_left_and_the_run_later_resumes_on_more_workers_with_unequal_data(
    cluster, on_cluster, tmp_path
):
    (tmp_path / "guard.yaml").write_text("max_restarts: 0\ncheckpoint.every: 1000")
    faults = ["0:0:3:pause", "0:0:4:slow", "1:0:45:bug"]
    with on_cluster("--config", "guard.yaml", JOB, *faults) as launch:
        node = node_of(cluster, paused_process(launch))
        drain(cluster, node)
        (tmp_path / "go-3").touch()
        assert launch.finish() == 1
    cluster.remove_node(node, allow_graceful=False)
    cluster.add_node(num_cpus=2)
    (preempted,) = incidents_of(tmp_path / "runs")
    (drained_host, _), (new_host, resumed_at) = starts(launch).values()
    assert (preempted["kind"], preempted["step"]) == ("preempted", resumed_at)
    assert new_host != drained_host

    with on_cluster("--workers", 2, JOB, "0:1:50:no_more_data") as launch:
        assert launch.finish() == 0
    assert [step for _, step in starts(launch).values()] == [45] * 2  # the error saved the run there
    assert "saved by 1 worker" in launch.output
    first, second = digests(launch)
    assert first == second


@pytest.mark.extra
def test_the_ranks_save_when_the_launchers_own_node_is_drained(tmp_path):
    with ray_cluster() as cluster:
        cluster.add_node(num_cpus=1)
        with guard_run(
            "--ray-address", cluster.address, JOB, "0:0:3:pause", "0:0:4:slow", cwd=tmp_path
        ) as launch:
            paused_process(launch)
            drain(cluster, cluster.head_node)
            (tmp_path / "go-3").touch()
            assert launch.finish() == 128 + signal.SIGTERM
    assert [each["kind"] for each in incidents_of(tmp_path / "runs")] == ["preempted"]


def test_a_job_trains_on_while_its_coordinator_is_dead_and_a_straggler_is_named(
    on_cluster, plain_digest, tmp_path
):
    token = {"GUARD_TOKEN": "a-secret"}
    faults = ["0:0:3:pause", "0:1:8:bad_batch", "0:0:12:pause", "0:1:13:slow"]
    with (
        Served(tmp_path / "journal", env=token) as coordinator,
        on_cluster("--workers", 2, JOB, *faults, GUARD_ADDRESS=coordinator.address, **token) as launch,
    ):
        paused_process(launch)
        coordinator.stop(signal.SIGKILL)
        (tmp_path / "go-3").touch()
        paused_process(launch)
        coordinator.start()
        (tmp_path / "go-12").touch()
        assert launch.finish() == 0
    incidents = incidents_of(tmp_path / "runs")
    assert digests(launch) == [plain_digest(2, without=8)] * 2
    assert [(each["kind"], each["rank"]) for each in incidents] == [("non_finite", 1), ("straggler", 1)]


def test_an_error_in_the_users_code_fails_once_with_its_own_traceback(on_cluster):
    with on_cluster("--workers", 2, JOB, "0:1:7:bug") as launch:
        assert launch.finish() == 1
    assert "rank 1 failed" in launch.output
    assert launch.output.count("Traceback") == 1
    assert launch.output.endswith("KeyError: 'a bug in the step'\n")
    assert "restarting" not in launch.output


@pytest.mark.extra
def test_a_worker_that_keeps_dying_ends_the_job(on_cluster, tmp_path):
    (tmp_path / "guard.yaml").write_text("max_restarts: 1\ncheckpoint.every: 1000")
    options = ["--name", "doomed", "--dir", "kept", "--config", "guard.yaml"]
    with on_cluster(*options, JOB, "0:0:3:kill", "1:0:3:kill", "2:0:3:kill") as launch:
        assert launch.finish() == 1
    assert "max_restarts: 1" in launch.output
    assert [each["actions"] for each in incidents_of(tmp_path / "kept", "doomed")] == [["restart"], ["halt"]]
    assert RunFolder(tmp_path / "kept", "doomed").read_record().incidents[-1].actions == ("halt",)


def test_a_job_halts_when_no_node_replaces_a_lost_one(cluster, on_cluster, tmp_path):
    (tmp_path / "guard.yaml").write_text("hang_timeout: 1")
    (tmp_path / "train.py").write_text("import os, time\nprint('paused at', os.getpid())\ntime.sleep(900)")
    with on_cluster("--workers", 3, "--config", "guard.yaml", "train.py") as launch:
        cluster.remove_node(node_of(cluster, paused_process(launch)), allow_graceful=False)
        status = launch.finish()
    cluster.add_node(num_cpus=2)
    assert status == 1
    assert "room for 2 of 3 workers, and no node joined" in launch.output


def test_gpus_that_the_cluster_lacks_are_refused(on_cluster):
    with on_cluster("--gpus-per-worker", 1, JOB) as launch:
        assert launch.finish() == 2
    assert "offers 0 GPU" in launch.output
