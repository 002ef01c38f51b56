"""Real runs whose coordinator, journal or records fail."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from guard.coordinator import stored
from guard.coordinator.history import last_status, load_history
from guard.errors import GuardError
from guard.runs.run_folder import RunFolder
from tests.support.coordinators import Served, eventually
from tests.support.training import NAN, Job, batches, mlp


def lower_the_rate(run_folder):
    """Has an operator set the rate's factor, and stops the run once that has taken effect."""
    job, data = Job(mlp), batches(50)
    data[3][0][0, 0] = NAN
    command = [
        sys.executable,
        "-m",
        "guard",
        "set",
        "--dir",
        run_folder,
        "--name",
        "job",
        "--lr-factor",
        "0.25",
    ]
    steps = job.watch(run_folder).train(job.step, data, steps=10**7)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as operator:
        for _ in steps:
            if operator.poll() is not None:
                break
    steps.close()
    assert operator.returncode == 0
    return job.run.index


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    dir = tmp_path_factory.mktemp("saved")
    return dir, lower_the_rate(dir)


def make_a_folder(file):
    file.unlink(missing_ok=True)
    file.mkdir()


DAMAGES = {
    "zeroed": lambda file: file.write_bytes(bytes(5000)),
    "folder": make_a_folder,
    "schema": lambda file: file.write_bytes(file.read_bytes().replace(b"TABLE", b"T\xf1BLE")),
    "entry": lambda file: file.write_bytes(file.read_bytes().replace(b'"remedies"', b'"rem\xffdies"')),
    "other": lambda file: file.write_text("{}"),
}


@pytest.mark.parametrize(
    ("names", "damage"),
    [
        (["run.json"], "folder"),
        (["run.json"], "other"),
        (["journal.sqlite"], "schema"),
        (["journal.sqlite"], "folder"),
        (["journal.sqlite"], "entry"),
        (["run.json", "lease.json"], "zeroed"),
    ],
)
def test_damaged_records_are_set_aside_and_the_rest_is_kept(saved, tmp_path, caplog, names, damage):
    dir, before = shutil.copytree(saved[0], tmp_path / "runs"), load_history(saved[0], "job")
    for name in names:
        DAMAGES[damage](dir / "job" / name)
    assert load_history(dir, "job").incidents == before.incidents
    assert last_status(RunFolder(dir, "job")).settings.lr_factor == 0.25
    caplog.clear()
    job = Job(mlp)
    job.guarded(dir, batches(50), steps=saved[1] + 2)
    assert job.indices == [saved[1], saved[1] + 1]
    record = RunFolder(dir, "job").read_record()
    assert (record.run_id, record.overrides.latest.lr_factor) == (before.run_id, 0.25)
    assert {each.id for each in before.incidents} <= {each.id for each in job.incidents}
    first_step = saved[1] if "journal.sqlite" in names else before.steps[0].step
    assert load_history(dir, "job").steps[0].step == first_step
    for name in names:
        [kept] = (dir / "job").glob(f"{name}.damaged-*")
        assert kept.name in caplog.text


def test_with_no_readable_copy_the_error_names_the_file(saved, tmp_path):
    dir = shutil.copytree(saved[0], tmp_path / "runs")
    make_a_folder(dir / "job/run.json")
    DAMAGES["schema"](dir / "job" / stored.FILE_NAME)
    for read in (lambda: load_history(dir, "job"), lambda: last_status(RunFolder(dir, "job"))):
        with pytest.raises(GuardError, match=r"job/run\.json is a folder"):
            read()


def test_absurd_times_are_read_as_unknown(saved, tmp_path):
    dir = shutil.copytree(saved[0], tmp_path / "runs")
    record = json.loads((dir / "job/run.json").read_text())
    record["incidents"][0]["time"] = 1e300
    (dir / "job/run.json").write_text(json.dumps(record))
    with closing(sqlite3.connect(dir / "job" / stored.FILE_NAME)) as db, db:
        db.execute("UPDATE steps SET time = -1e300")
    history = load_history(dir, "job")
    assert history.incidents[0].time == 0 and {step.time for step in history.steps} == {0}


def test_a_journal_whose_writer_died_in_a_commit_is_read_and_left_alone(saved, tmp_path):
    dir = shutil.copytree(saved[0], tmp_path / "runs")
    script = """if True:
        import os, sqlite3, sys
        db = sqlite3.connect(sys.argv[1])
        assert db.execute("PRAGMA journal_mode").fetchone() == ("delete",)
        db.execute("PRAGMA cache_size = 1")
        db.execute("DELETE FROM steps")
        db.execute("UPDATE entries SET body = zeroblob(1000000)")
        os._exit(0)
    """
    subprocess.run([sys.executable, "-c", script, dir / "job" / stored.FILE_NAME], check=True)
    assert load_history(dir, "job").steps == load_history(saved[0], "job").steps
    assert (dir / "job/journal.sqlite-journal").exists()


def databases(folder):
    return sorted(path.name for path in folder.glob("*.sqlite"))


def test_an_embedded_journal_is_the_only_history_and_follows_a_renamed_folder(tmp_path):
    Job(mlp).guarded(tmp_path, batches(50), steps=10)
    assert databases(tmp_path / "job") == [stored.FILE_NAME]
    (tmp_path / "job").rename(tmp_path / "renamed")
    assert len(load_history(tmp_path, "renamed").steps) == 10
    job = Job(mlp)
    list(job.watch(tmp_path, name="renamed").train(job.step, batches(50), steps=15))
    history = load_history(tmp_path, "renamed")
    assert [step.step for step in history.steps] == list(range(15))
    assert history.totals.steps == 15


def test_a_run_that_changes_its_coordinator_keeps_its_whole_history(tmp_path, monkeypatch):
    Job(mlp).guarded(tmp_path / "runs", batches(50), steps=10)
    with Served(tmp_path / "served") as served, monkeypatch.context() as patch:
        patch.setenv("GUARD_ADDRESS", served.address)
        Job(mlp).guarded(tmp_path / "runs", batches(50), steps=15)
    assert databases(tmp_path / "runs/job") == [stored.HISTORY_FILE, stored.FILE_NAME]
    Job(mlp).guarded(tmp_path / "runs", batches(50), steps=18)
    history = load_history(tmp_path / "runs", "job")
    assert [step.step for step in history.steps] == list(range(18))
    assert history.totals.steps == 18


def test_a_damaged_history_file_is_set_aside(tmp_path, caplog):
    (tmp_path / "job/journal.lock").mkdir(parents=True)
    Job(mlp).guarded(tmp_path, batches(50), steps=10)
    DAMAGES["schema"](tmp_path / "job" / stored.HISTORY_FILE)
    Job(mlp).guarded(tmp_path, batches(50), steps=12)
    [kept] = (tmp_path / "job").glob(f"{stored.HISTORY_FILE}.damaged-*")
    assert kept.name in caplog.text
    assert [step.step for step in load_history(tmp_path, "job").steps] == [10, 11]


def test_a_folder_with_the_same_steps_in_both_files_counts_them_once(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/two_histories_v1", tmp_path, dirs_exist_ok=True)
    assert databases(tmp_path / "job") == [stored.HISTORY_FILE, stored.FILE_NAME]
    history = load_history(tmp_path, "job")
    assert [step.step for step in history.steps] == [0, 1, 2, *range(4, 10)]
    assert (history.totals.steps, len(history.incidents)) == (9, 1)
    (tmp_path / "job" / stored.FILE_NAME).unlink()
    assert load_history(tmp_path, "job").steps == history.steps


def halts(job, dir):
    """A halt is a decision, which the mode asks for at the first bad batch."""
    data = batches(10)
    data[5][0][0, 0] = NAN
    with pytest.raises(GuardError, match="the mode is `halt`"):
        job.guarded(dir, data, {"mode": "halt", "decision_timeout": 0.2})


def test_a_folder_that_cannot_hold_a_journal_ends_no_run(tmp_path, caplog):
    (tmp_path / "job/journal.lock").mkdir(parents=True)
    halts(Job(mlp), tmp_path)
    assert "journal.lock" in caplog.text
    assert len(load_history(tmp_path, "job").steps) == 5


def test_a_coordinator_that_cannot_start_ends_no_run(tmp_path, caplog, monkeypatch):
    (tmp_path / "job/journal.lock").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    halts(Job(mlp), tmp_path)
    assert "starting without a coordinator" in caplog.text
    assert len(load_history(tmp_path, "job").directives) == 1


def test_a_coordinator_that_refuses_the_job_ends_no_run(tmp_path, caplog, monkeypatch):
    with Served(tmp_path / "served", env={"GUARD_TOKEN": "right"}) as served:
        monkeypatch.setenv("GUARD_ADDRESS", served.address)
        monkeypatch.setenv("GUARD_TOKEN", "wrong")
        halts(Job(mlp), tmp_path)
    assert "refused the token" in caplog.text


def test_a_decision_made_alone_is_handed_over_once_and_the_folder_stands_alone(tmp_path, monkeypatch):
    data, job = batches(60), Job(mlp)

    def body(index):
        if index == 20 and not job.incidents:
            served.stop(signal.SIGKILL)
            job.bare.fc1.weight.data[0, 0] = NAN
        if index == 40:
            served.start()
            eventually(lambda: load_history(served.dir, "job", ask_coordinator=False).directives)

    with Served(tmp_path / "served") as served:
        monkeypatch.setenv("GUARD_ADDRESS", served.address)
        job.guarded(tmp_path / "runs", data, {"decision_timeout": 0.2, "checkpoint.every": 10}, body)
    monkeypatch.delenv("GUARD_ADDRESS")
    (tmp_path / "runs/job").rename(tmp_path / "runs/renamed")
    [rollback] = (each for each in job.incidents if "rollback" in each.actions)
    for history in (load_history(served.dir, "job"), load_history(tmp_path / "runs", "renamed")):
        assert [each.id for each in history.directives] == [rollback.id]
        assert [each for each in history.incidents if each.actions] == [rollback]
        assert (history.overrides.revision, history.outcome) == (1, "finished")
        assert {each.step for each in history.steps} == set(range(60))
