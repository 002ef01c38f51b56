"""Incidents reach the tracker that a hand-written loop has open."""

import random
import subprocess
import sys
import threading

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import guard
from guard.records import Incident, Overrides
from guard.replay import read_log
from guard_agents.trackers import publisher
from tests.support.trackers import read_events, read_mlflow, read_wandb
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp
from tests.support.unedited import exec_script


def spoilt(count=12, at=(4, 9)):
    data = batches(count)
    for index in at:
        data[index][0][0, 0] = NAN
    return data


def ours(series):
    return {tag: points for tag, points in series.items() if tag.startswith("guard/")}


def test_tensorboard_gets_each_skip_with_its_message(tmp_path):
    with SummaryWriter(tmp_path / "tb") as writer:
        job = Job()
        job.guarded(
            tmp_path, spoilt(), body=lambda index: writer.add_scalar("loss", job.losses[index], index)
        )
    series = read_events(tmp_path / "tb")
    assert series["guard/skips"] == [(4, 1), (9, 2)] and series["guard/lr_factor"] == [(4, 1), (9, 1)]
    texts = [(step, text.split()) for step, text in series["guard/incident"]]
    assert texts == [(each.step, str(each).split()) for each in job.incidents]
    assert [step for step, _ in series["loss"]] == job.indices


@pytest.mark.parametrize(("at", "config"), [((), None), ((4,), {"trackers": False})], ids=["healthy", "off"])
def test_nothing_is_written(tmp_path, at, config):
    with SummaryWriter(tmp_path / "tb"):
        Job().guarded(tmp_path, spoilt(at=at), config)
    assert read_events(tmp_path / "tb") == {}


def test_a_lowered_rate_shows_and_shows_again_after_a_resume(tmp_path):
    def train(folder, steps):
        job = Job(
            lambda: torch.nn.Linear(6, 1),
            lambda parameters: torch.optim.SGD(parameters, lr=0.02),
            schedule=lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda step: 1 if step < 115 else 60),
        )
        with SummaryWriter(tmp_path / folder):
            job.guarded(tmp_path, batches(200), steps=steps)
        return job, read_events(tmp_path / folder)

    job, first = train("first", 160)
    factor = first["guard/lr_factor"][-1][1]
    assert factor < 1 and first["guard/rollbacks"][-1][1] == job.actions.count("rollback") > 0
    _, second = train("second", 162)
    assert second["guard/lr_factor"] == [(160, factor)] and "guard/incident" not in second
    with SummaryWriter(tmp_path / "first") as writer:
        for step in range(200):
            writer.add_scalar("loss", 1.0, step)
    assert "learning rate" not in read_log(tmp_path / "first").columns


def test_of_several_writers_that_of_training_gets_it_and_a_closed_one_stays_closed(tmp_path):
    SummaryWriter(tmp_path / "closed").close()
    with SummaryWriter(tmp_path / "train"), SummaryWriter(tmp_path / "val"):
        Job().guarded(tmp_path, spoilt())
    assert [name for name in ("closed", "train", "val") if read_events(tmp_path / name)] == ["train"]


def test_a_writer_that_is_opened_late_gets_what_came_before(tmp_path):
    tensorboardx, writers = pytest.importorskip("tensorboardX"), []

    def body(index):
        if index == 6:
            writers.append(tensorboardx.SummaryWriter(str(tmp_path / "tb")))

    Job().guarded(tmp_path, spoilt(at=(4,)), body=body)
    writers[0].close()
    assert read_events(tmp_path / "tb")["guard/skips"] == [(4, 1)]


def test_a_tracker_that_raises_costs_one_warning_and_no_bit(tmp_path, caplog):
    class Full(SummaryWriter):
        def add_scalar(self, *_):
            random.random()
            raise OSError("No space left on device")

    with Full(tmp_path / "tb"):
        assert_same_bits(Job().guarded(tmp_path, spoilt()), Job().plain(spoilt(), without=(4, 9)))
    assert caplog.text.count("TensorBoard missed an incident") == 1


def test_training_ends_while_a_tracker_is_stalled_and_it_catches_up(tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "WAIT_SECONDS", 0.05)
    answers, written = threading.Event(), threading.Semaphore(0)

    class Stalled(SummaryWriter):
        def add_text(self, *arguments):
            answers.wait()
            super().add_text(*arguments)
            written.release()

    with Stalled(tmp_path / "tb"):
        job = Job()
        job.guarded(tmp_path, spoilt())
        assert job.actions == ["skip", "skip"]
        answers.set()
        assert written.acquire(timeout=60) and written.acquire(timeout=60)
    assert [step for step, _ in read_events(tmp_path / "tb")["guard/incident"]] == [4, 9]


def test_restarted_workers_tell_why_they_were_restarted(tmp_path):
    lost = Incident(step=7, kind="worker_lost", message="Rank 1 died.", actions=("restart",))
    with SummaryWriter(tmp_path):
        publisher.TrackerPublisher(is_on=True, is_restart=True).start(5, [lost], Overrides())
    assert "Rank 1 died" in read_events(tmp_path)["guard/incident"][0][1]


@pytest.mark.slow
@pytest.mark.extra
def test_an_unedited_script_on_two_ranks_gets_one_point_for_each_incident(tmp_path):
    def script():
        job = Job(mlp)
        with SummaryWriter(f"tb/{torch.distributed.get_rank()}"):
            job.plain(spoilt())

    ended = exec_script(script, tmp_path, ranks=2)
    assert read_events(tmp_path / "tb/0")["guard/incidents"][-1] == (9, len(ended.incidents))
    assert read_events(tmp_path / "tb/0")["guard/skips"][-1] == (9, 2)
    assert read_events(tmp_path / "tb/1") == {}


@pytest.mark.slow
@pytest.mark.extra
@pytest.mark.parametrize("names_steps", [False, True])
def test_wandb_keeps_its_steps_and_gets_alerts(tmp_path, wandb, names_steps):
    job = Job()
    with wandb.init() as run:
        bits = job.guarded(
            tmp_path,
            spoilt(),
            body=lambda index: run.log({"own": index}, step=index if names_steps else None),
        )
    rows, alerts = read_wandb(tmp_path)
    steps = job.indices if names_steps else range(10)
    assert [(row["_step"], row["own"]) for row in rows] == list(zip(steps, job.indices, strict=True))
    assert [(row["guard/step"], row["guard/skips"]) for row in rows if ours(row)] == [(4, 1), (9, 2)]
    assert [(each.level, each.text) for each in alerts] == [("WARN", str(each)) for each in job.incidents]
    assert_same_bits(bits, Job().plain(spoilt(), without=(4, 9)))


@pytest.mark.slow
@pytest.mark.extra
def test_a_halt_is_an_error_in_wandb(tmp_path, wandb):
    with pytest.raises(guard.Halted), wandb.init():
        Job().guarded(tmp_path, spoilt(), {"mode": "halt"})
    assert [(each.level, each.title) for each in read_wandb(tmp_path)[1]] == [
        ("ERROR", "guard: non_finite (halt)")
    ]


@pytest.mark.slow
@pytest.mark.extra
def test_the_active_mlflow_run_gets_metrics_and_tags(tmp_path, mlflow):
    with mlflow.start_run():  # which draws its name from `random`
        job = Job()
        bits = job.guarded(tmp_path, spoilt())
    metrics, tags = read_mlflow(mlflow)
    assert metrics["guard/skips"] == [(4, 1), (9, 2)]
    assert [tags["guard/incident_01"], tags["guard/last_incident"]] == list(map(str, job.incidents))
    assert_same_bits(bits, Job().plain(spoilt(), without=(4, 9)))


@pytest.mark.slow
@pytest.mark.extra
def test_no_tracker_is_imported_for_a_script_that_has_none(tmp_path):
    script = f"""
import sys
from tests.support.training import Job, batches
data, job = batches(6), Job()
data[3][0].fill_(float("nan"))
job.guarded({str(tmp_path)!r}, data)
print(job.actions, {{"tensorboard", "tensorboardX", "wandb", "mlflow"}} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "['skip'] set()\n", done.stderr
