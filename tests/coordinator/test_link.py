"""Links and supervisors against real coordinators, over gRPC."""

import random
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from guard.config import GuardConfig
from guard.coordinator.embedded import EmbeddedCoordinator
from guard.coordinator.history import load_history, run_names
from guard.errors import CoordinatorUnavailable, GuardError
from guard.records import Action, Activity, Command, Kind, Outcome, Overrides
from guard.runs.run_folder import RunFolder, RunRecord
from guard.wire import discovery, outbox
from guard.wire.client import Client
from guard.wire.link import Link
from guard.wire.messages import OrderRequest
from guard.wire.methods import PLACE_ORDER
from guard.wire.supervisor import Supervisor
from tests.support.coordinators import (
    Served,
    checkpoint,
    divergence,
    eventually,
    free_address,
    incident,
    pulse,
    step_report,
    worker,
)


def test_all_that_was_reported_is_journalled_by_close(coordinator, connect, tmp_path):
    generator = random.getstate()
    link, warning = connect(coordinator.address), incident()
    for step in range(1200):
        link.report(step_report(step))
    for item in (warning, warning.replace(count=2), checkpoint(5), checkpoint(5, "healthy")):
        link.report(item)
    fault = divergence()
    directive = link.decide(fault, Overrides(), 30)
    assert link.decide(fault, directive.overrides, 30) == directive
    link.close(Outcome.FINISHED)
    history = load_history(tmp_path, "gpt")
    assert [each.step for each in history.steps] == list(range(1200))
    assert history.incidents == (warning.replace(count=2), directive.incident)
    assert [each.state for each in history.checkpoints] == ["healthy"]
    assert (history.faults, history.directives, history.outcome) == ((fault,), (directive,), "finished")
    assert random.getstate() == generator


def test_a_rank_that_starts_before_rank_0_loses_nothing(coordinator, connect, tmp_path):
    connect(coordinator.address, rank=1, world_size=2).report(early := incident(rank=1))
    connect(coordinator.address, world_size=2)
    assert eventually(lambda: load_history(tmp_path, "gpt").incidents) == (early,)


def test_a_job_registers_again_after_it_closed(coordinator, connect):
    connect(coordinator.address).close(Outcome.FINISHED)
    assert connect(coordinator.address).decide(divergence(), Overrides(), 30).incident.actions


def test_a_record_too_large_for_a_request_is_merged_all_the_same(coordinator, connect):
    incidents = tuple(incident(step, message="x" * 7000, time=step) for step in range(700))
    record = RunRecord(run_id="id", incidents=incidents)
    assert connect(coordinator.address, register=False).register(GuardConfig(), record, 30) == record


def test_a_step_that_cannot_be_sent_costs_no_incident(coordinator, connect, tmp_path):
    link = connect(coordinator.address, register=False)
    link.report(step_report(0, seconds=float("nan")))
    link.report(kept := incident())
    link.register(GuardConfig(), RunRecord(run_id="id"), 30)
    assert eventually(lambda: load_history(tmp_path, "gpt").incidents) == (kept,)


def test_a_full_queue_drops_the_oldest_steps_and_no_incident():
    box = outbox.Outbox()
    box.steps.extend(step_report(step) for step in range(outbox.QUEUED_STEPS + 5))
    for step in range(15_000):
        box.add(incident(step))
    steps, incidents = [], 0
    while not box.empty:
        box.delivered(batch := box.batch(worker()))
        steps += batch.steps
        incidents += len(batch.incidents)
    assert (steps[0].step, len(steps), incidents) == (5, outbox.QUEUED_STEPS, 15_000)


def test_a_second_live_job_is_refused(coordinator, connect):
    first = connect(coordinator.address)
    with pytest.raises(GuardError, match="'gpt' is already live"):
        connect(coordinator.address, job="second")
    assert first.decide(divergence(), Overrides(), 30).incident.actions


def test_a_killed_job_on_this_host_gives_up_its_name_at_once(coordinator, connect):
    with subprocess.Popen(["sleep", "60"]) as process:
        connect(coordinator.address, pid=process.pid)
        process.kill()
    record = RunRecord(run_id="id")
    assert (
        connect(coordinator.address, job="second", register=False).register(GuardConfig(), record, 3)
        == record
    )


def test_a_job_outlives_its_coordinator_and_its_journal(connect, tmp_path):
    with Served(tmp_path / "first") as served:
        link, fault = connect(served.address), divergence()
        link.report(before := incident())
        directive = link.decide(fault, Overrides(), 30)
        served.stop(signal.SIGKILL)
        link.report(during := incident())
        with pytest.raises(CoordinatorUnavailable, match=served.address):
            link.decide(divergence(), directive.overrides, 0.1)
        late = connect(served.address, run="late", register=False)
        with pytest.raises(CoordinatorUnavailable):
            late.register(GuardConfig(), RunRecord(run_id="id"), 0.1)
        late.report(unregistered := incident())

        served.start()
        assert link.decide(fault, directive.overrides, 30) == directive
        assert late.decide(divergence(), Overrides(), 30).incident.actions
        eventually(lambda: unregistered in load_history(served.dir, "late").incidents)
        eventually(lambda: {before, during} < set(load_history(served.dir, "gpt").incidents))

        assert served.stop(signal.SIGTERM) == 0
        served.dir = tmp_path / "empty"
        served.start()
        eventually(lambda: len(run_names(served.dir)) == 2)
        eventually(lambda: {before, during} <= set(load_history(served.dir, "gpt").incidents))
        assert load_history(served.dir, "gpt").overrides == directive.overrides
        for each in (link, late):
            each.close(Outcome.FINISHED)


def test_one_coordinator_to_a_journal(coordinator, tmp_path):
    with pytest.raises(GuardError, match="already live"):
        EmbeddedCoordinator(tmp_path / "gpt")
    with pytest.raises(AssertionError, match=r"(?s)ended with 1.*already live"):
        Served(tmp_path / "gpt")
    coordinator.close()
    EmbeddedCoordinator(tmp_path / "gpt").close()


def test_forked_children_are_quiet_and_do_not_keep_the_lock(tmp_path):
    script = """
        import os, signal, sys
        from guard.coordinator.embedded import EmbeddedCoordinator
        from guard.config import GuardConfig
        from guard.records import Overrides
        from guard.runs.run_folder import RunRecord
        from guard.wire.link import Link
        from tests.support.coordinators import divergence, pulse, worker

        link = Link(EmbeddedCoordinator(sys.argv[1]).address, worker(), pulse, heartbeat=0.001)
        link.register(GuardConfig(), RunRecord(run_id="id"), 30)
        for _ in range(10):
            if (child := os.fork()) == 0:
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            link.decide(divergence(), Overrides(), 30)
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, cwd=root) as process:
        assert process.wait() == -signal.SIGKILL
        EmbeddedCoordinator(tmp_path).close()
        assert process.communicate()[1] == b""
    assert len(load_history(tmp_path, "gpt").directives) == 10


def test_a_launchers_coordinator_moves_to_the_run_folder(connect, tmp_path):
    folder, record = RunFolder(tmp_path / "runs", "gpt"), RunRecord(run_id="id")
    folder.write_record(record)
    with (
        EmbeddedCoordinator(tmp_path / "one", follow_run=True) as first,
        EmbeddedCoordinator(tmp_path / "two", follow_run=True) as second,
    ):
        connect(first.address, register=False).register(GuardConfig(), record, 30, folder)
        with pytest.raises(GuardError, match="already live"):
            connect(second.address, job="second", register=False).register(GuardConfig(), record, 30, folder)
        assert discovery.find(folder).address == first.address
        supervisor = Supervisor(first.endpoint, "job")
        supervisor.record(own := incident(kind=Kind.PREEMPTED))
        assert supervisor.run() == ("gpt", str(tmp_path / "runs"))
        supervisor.close(Outcome.PREEMPTED)
    assert load_history(tmp_path / "runs", "gpt").incidents == (own,)


def stuck_since(began):
    return lambda: pulse(activity=Activity.FETCHING, seconds=time.monotonic() - began, stack="in my_loader")


def test_the_supervisor_hears_of_a_hang_and_counts_it_once(coordinator, connect, tmp_path):
    config = {"hang_timeout": 0.4, "max_restarts": 1}
    connect(coordinator.address, config, supervised=True, beat=stuck_since(time.monotonic()))
    supervisor = Supervisor(coordinator.address, "job")
    hang = eventually(lambda: supervisor.poll(0))
    assert (hang.kind, hang.rank, hang.actions) == (Kind.HANG, 0, (Action.RESTART,))
    assert supervisor.worker_lost(0, 0, "host0", "killed") == hang
    assert supervisor.poll(1) is None
    halt = supervisor.worker_lost(1, 0, "host0", "killed by signal 9")
    assert halt.actions == (Action.HALT,) and "Rank 0 on host0" in halt.message
    supervisor.close(Outcome.HALTED)
    assert load_history(tmp_path, "gpt").incidents == (hang, halt)


def test_without_a_launcher_rank_0_prints_the_hang_and_hears_of_it(coordinator, connect, caplog):
    link = connect(coordinator.address, {"hang_timeout": 0.4}, beat=stuck_since(time.monotonic()))
    [notice] = eventually(link.take_notices)
    assert (notice.kind, notice.actions) == (Kind.HANG, ())
    assert link.hang == notice and caplog.messages.count(str(notice)) == 1


def test_the_supervisor_decides_alone_and_reports_later(coordinator, connect, tmp_path):
    down = Supervisor(free_address(), "job", max_restarts=1)
    assert down.poll(0) is None
    assert [down.worker_lost(n, None, None, "gone").actions for n in (0, 1)] == [("restart",), ("halt",)]
    down.close(Outcome.HALTED)

    supervisor = Supervisor(coordinator.address, "job")
    before_any_run = supervisor.worker_lost(0, 1, "host1", "gone")
    connect(coordinator.address, attempt=1)
    assert supervisor.poll(1) is None
    history = load_history(tmp_path, "gpt")
    assert (history.incidents, history.outcome) == ((before_any_run,), None)
    supervisor.close(Outcome.FINISHED)


def test_a_command_reaches_a_link_in_the_coordinators_process_before_its_next_heartbeat(coordinator):
    link = Link(coordinator.address, worker(), pulse, heartbeat=3600, in_process=coordinator)
    link.register(GuardConfig(), RunRecord(run_id=worker().run_id), 30)
    eventually(lambda: coordinator._server.coordinator.runs["gpt"].liveness.ranks)
    command = Command(verb="stop")
    with Client(coordinator.endpoint) as operator:
        operator.call(PLACE_ORDER, OrderRequest(name="gpt", command=command), 30)
    eventually(lambda: link.command_waiting)
    assert link.take_command() == command
    link.close(Outcome.FINISHED)
