import resource
import shutil
import signal
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from guard.coordinator import stored
from guard.coordinator.history import load_history
from guard.coordinator.journal import Journal
from guard.errors import CoordinatorUnavailable, GuardError
from guard.records import Action, Outcome, Overrides
from guard.runs.run_folder import RunFolder, RunRecord
from guard.wire import limits, methods
from guard.wire.client import Client
from guard.wire.endpoint import Endpoint
from guard.wire.messages import DecideRequest, RunQuery, SyncRequest
from tests.support.coordinators import Bench, Served, divergence, eventually, incident, step_report, worker

FIXTURE = Path(__file__).parents[1] / "fixtures" / "journal_v1"


def test_a_version_1_journal_is_read_without_a_trace(tmp_path):
    dir = shutil.copytree(FIXTURE, tmp_path / "what? 100% #1")
    before = {file.name: file.read_bytes() for file in dir.iterdir()}
    history = load_history(dir, "gpt")
    assert [(each.kind, each.actions) for each in history.incidents] == [
        ("non_finite", ("skip",)),
        ("divergence", ("rollback", "lower_lr")),
        ("command", ("change_precision",)),
        ("worker_lost", ("restart",)),
    ]
    assert [(each.revision, each.step) for each in history.steps][39:41] == [(0, 39), (1, 10)]
    assert (history.overrides.latest.lr_factor, history.overrides.latest.precision) == (0.5, "fp32")
    assert (history.faults[0].evidence.onset, history.directives[0].rollback_to) == (20, 10)
    assert [(each.state, each.step) for each in history.orders] == [("applied", 50)]
    assert [each.state for each in history.checkpoints] == ["healthy", "rejected"]
    assert (history.outcome, history.totals.steps) == ("finished", 80)
    assert {file.name: file.read_bytes() for file in dir.iterdir()} == before


def test_a_run_resumes_from_a_version_1_journal(tmp_path):
    bench = Bench(shutil.copytree(FIXTURE, tmp_path / "journal"))
    assert bench.register(worker(job="today")).record.overrides.revision == 2
    bench.journal.close()


@pytest.mark.parametrize(
    ("damage", "words"), [("newer", "upgrade training-guard"), ("garbage", "not a database")]
)
def test_a_journal_that_cannot_be_used_is_named_and_left_alone(tmp_path, damage, words):
    path = tmp_path / stored.FILE_NAME
    if damage == "newer":
        with closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA user_version = 2")
    else:
        path.write_text("garbage " * 1000)
    before = path.read_bytes()
    for use in (Journal, Journal, lambda dir: load_history(dir, "gpt")):
        with pytest.raises(GuardError, match=words):
            use(tmp_path)
    assert path.read_bytes() == before
    RunFolder(tmp_path, "gpt").write_record(RunRecord(incidents=(mirrored := incident(),)))
    assert load_history(tmp_path, "gpt").incidents == (mirrored,)


def test_a_long_series_is_thinned_but_keeps_its_span_its_spikes_and_its_end(bench, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_STEPS", 400)
    bench.register(worker())
    for start in range(0, 20_000, 100):
        steps = [step_report(step, loss=9.0 if step == 777 else 1.0) for step in range(start, start + 100)]
        bench.sync(worker(), steps=steps)
        bench.journal.commit()
    history = load_history(bench.dir, "gpt")
    kept = [each.step for each in history.steps]
    assert 100 <= len(kept) <= 400 and 777 in kept and kept[-40:] == list(range(19_960, 20_000))
    assert {step // 1000 for step in kept} == set(range(20)) and history.totals.steps == 20_000


def test_incidents_and_runs_are_bounded_too(bench, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_ENTRIES", 10)
    monkeypatch.setattr(limits, "KEPT_RUNS", 3)
    for name in "abcde":
        bench.register(worker(run=name))
        bench.sync(worker(run=name), incidents=[incident(step) for step in range(25)])
    bench.journal.commit()
    assert bench.journal.reader.names() == ["c", "d", "e"]
    assert [each.step for each in load_history(bench.dir, "e").incidents] == list(range(15, 25))


def test_kill_9_at_any_moment_loses_nothing_that_was_acknowledged(connect, tmp_path):
    decided, reported = {}, set()

    def keep_asking(address):
        with Client(Endpoint(address)) as client, pytest.raises(CoordinatorUnavailable):
            for step in range(100_000):
                fault, skip = divergence(step), incident(step, actions=(Action.SKIP,))
                request = DecideRequest(worker=worker(), fault=fault, overrides=Overrides())
                decided[fault.incident.id] = client.call(methods.DECIDE, request, 30)
                assert client.call(
                    methods.SYNC, SyncRequest(worker=worker(), incidents=(skip,)), 30
                ).registered
                reported.add(skip)

    with Served(tmp_path) as served:
        connect(served.address).close(Outcome.RESTARTING)
        for kill_after in (10, 35, 80):
            askers = [threading.Thread(target=keep_asking, args=(served.address,)) for _ in range(4)]
            for asker in askers:
                asker.start()
            eventually(lambda count=kill_after: len(decided) >= count)
            served.stop(signal.SIGKILL)
            for asker in askers:
                asker.join()
            history = load_history(tmp_path, "gpt")
            assert set(decided.values()) <= set(history.directives) and reported <= set(history.incidents)
            served.start()
        with Client(Endpoint(served.address)) as client:
            assert client.call(methods.READ_HISTORY, RunQuery(name="gpt"), 30) == history


def test_no_decision_is_given_while_the_journal_cannot_be_written(connect, tmp_path):
    with Served(tmp_path) as served:
        link, fault = connect(served.address), divergence()
        usual = resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, (0, usual[1]))
        link.report(meanwhile := incident())
        with pytest.raises(CoordinatorUnavailable):
            link.decide(fault, Overrides(), 0.5)
        resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, usual)
        directive = link.decide(fault, Overrides(), 30)
        link.close(Outcome.FINISHED)
    assert served.log.count("cannot write the journal") == 1
    assert set(load_history(tmp_path, "gpt").incidents) == {meanwhile, directive.incident}
