"""On a small volume the guard's files give way to the script's, and the last healthy one never in silence."""

import contextlib
import io
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import guard
from guard.records import CheckpointReport, CheckpointState
from guard.runs.run_folder import RunFolder
from guard_agents.checkpoints import disk_budget
from guard_agents.checkpoints.disk_budget import Worth
from guard_agents.checkpoints.retention import by_worth
from tests.support.ranks import on_ranks
from tests.support.training import Job, assert_same_bits, batches, layers, mse
from tests.support.unedited import exec_script
from tests.support.volumes import enter_volume, require_mounts

STATE = 4 << 20
"""About the bytes of `wide` under plain SGD."""


@pytest.fixture
def volume(tmp_path):
    require_mounts()
    return tmp_path


def wide():
    return layers(fc1=nn.Linear(6, 1024), fc2=nn.Linear(1024, 1024), fc3=nn.Linear(1024, 1))


def sgd(parameters):
    return torch.optim.SGD(parameters, 1e-3)


def save_to_open_file(state, path):
    with Path(path).open("wb") as file:
        torch.save(state, file)


def save_by_hand(state, path):
    Path(path).write_bytes(safetensors.torch.save(state))


WRITERS = {
    "torch": (lambda state, path: torch.save(state, path), lambda path: torch.load(path)),
    "open file": (save_to_open_file, lambda path: torch.load(path)),
    "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
}


def hide_free_space():
    """A quota refuses writes on a volume that looks empty."""
    disk_budget._free_at = lambda place: 1 << 40


def checkpoint_steps():
    return sorted(int(path.name.split("-")[1]) for path in Path("runs/job/checkpoints").glob("step-*"))


def test_the_last_healthy_checkpoint_is_the_last_to_give_way():
    states = ["healthy", "rejected", "healthy", "verified", "verified", "verified"]
    reports = [
        CheckpointReport(name=str(step), step=step, revision=0, state=CheckpointState(state))
        for step, state in enumerate(states)
    ]
    order = [(report.step, worth) for report, worth in by_worth(reports)]
    surplus = [(step, Worth.SURPLUS) for step in (0, 1, 4)]
    assert order == [*surplus, (3, Worth.WAY_BACK), (5, Worth.LAST), (2, Worth.LAST)]


@pytest.mark.parametrize(
    ("writer", "room", "is_quota"),
    [("torch", 4.3, False), ("torch", 1.5, True), ("open file", 2.5, True), ("open file", 1.5, False)],
)
def test_an_unedited_script_overwrites_its_file_wherever_it_could_alone(volume, writer, room, is_quota):
    def script():
        enter_volume(volume, room * STATE)
        if is_quota:
            hide_free_space()
        model = wide()
        optimizer, (save, load) = sgd(model.parameters()), WRITERS[writer]
        for batch in batches(5):
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
            save(model.state_dict(), "last.pt")
            assert_same_bits(load("last.pt"), model.state_dict())
        return sorted(path.name for path in Path().iterdir())

    assert exec_script(script, volume).result == ["last.pt", "runs"]


def test_a_save_that_does_not_fit_even_in_place_leaves_the_old_file(volume):
    def script():
        enter_volume(volume, 1.5 * STATE)
        model = wide()
        optimizer = sgd(model.parameters())
        mse(model, batches(1)[0]).backward()
        optimizer.step()
        torch.save(model.state_dict(), "last.pt")
        with pytest.raises(RuntimeError):
            torch.save([model.state_dict(), torch.zeros(STATE)], "last.pt")
        assert_same_bits(torch.load("last.pt"), model.state_dict())

    exec_script(script, volume)


@pytest.mark.parametrize("writer", WRITERS)
def test_the_last_checkpoint_gives_way_to_a_failed_save_and_an_incident_says_so(volume, writer):
    def train(rank):
        def body(index):
            if index in (3, 4):
                save(job.bare.state_dict(), f"{index}.saved")
                assert_same_bits(dict(load(f"{index}.saved")), dict(job.bare.state_dict()))

        enter_volume(volume, 2.5 * STATE)
        hide_free_space()
        job, (save, load) = Job(wide, sgd), WRITERS[writer]
        job.guarded("runs", batches(6), body=body)
        return [incident.message for incident in RunFolder("runs", "job").read_record().incidents]

    (messages,) = on_ranks(1, train)
    assert any("step-00000000" in message and "was removed" in message for message in messages)


def test_a_finished_runs_checkpoints_give_way_but_not_in_vain(volume):
    def train(rank):
        enter_volume(volume, 2.5 * STATE)
        job = Job(wide, sgd)
        job.guarded("runs", batches(3))
        with pytest.raises(RuntimeError):
            torch.save(torch.zeros(STATE), "too-large.pt")
        Path("too-large.pt").unlink()
        kept = checkpoint_steps()
        assert not guard.load("runs/job", wide()).warnings
        torch.save(job.bare.state_dict(), "best.pt")
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            torch.save(job.bare.state_dict(), "last.pt")
        assert "the last healthy checkpoint of its run" in stderr.getvalue()
        return kept, checkpoint_steps()

    assert on_ranks(1, train) == [([3], [])]


def test_room_is_kept_for_a_writer_that_the_guard_cannot_see(volume):
    def train(rank):
        def body(index):
            if index % 4 == 3:
                save_by_hand(job.bare.state_dict(), f"{index}.saved")

        enter_volume(volume, 6.5 * STATE)
        job = Job(wide, sgd)
        job.guarded("runs", batches(13), {"checkpoint.every": 1, "checkpoint.keep": 10}, body)
        return checkpoint_steps()[-1], job.incidents

    assert on_ranks(1, train) == [(13, [])]


def test_a_disk_that_others_fill_never_takes_the_last_checkpoint(volume):
    def train(rank):
        def body(index):
            if index == 3:
                wait_for_checkpoint()
                with contextlib.suppress(OSError), Path("theirs").open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(".").free - STATE // 4)

        def wait_for_checkpoint():
            while not list(Path("runs/job/checkpoints").glob("*/state.json")):
                os.sched_yield()

        enter_volume(volume, 5 * STATE)
        job = Job(wide, sgd)
        job.guarded("runs", batches(25), body=body)
        return checkpoint_steps(), [incident.kind for incident in job.incidents]

    assert on_ranks(1, train) == [([0], ["checkpoint_failed"])]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["huggingface", "lightning"])
def test_a_trainer_that_rotates_its_checkpoints_fits_where_it_fits_alone(volume, library):
    def train(rank):
        def with_ballast(model):
            model.register_buffer("ballast", torch.zeros(STATE // 4))
            return model

        enter_volume(volume, 2.6 * STATE)
        hide_free_space()
        if library == "huggingface":
            from tests.support.huggingface import make_trainer

            trainer = make_trainer(
                "out", max_steps=8, save_strategy="steps", save_steps=2, save_total_limit=1
            )
            with_ballast(trainer.model)
            guard.attach(trainer, name="job", dir="runs")
            trainer.train()
        else:
            from lightning.pytorch.callbacks import ModelCheckpoint

            from tests.support.lightning import Regressor, loader, make_trainer

            trainer = make_trainer("out", [ModelCheckpoint("out", every_n_train_steps=2)], max_steps=8)
            guard.attach(trainer, name="job", dir="runs")
            trainer.fit(with_ballast(Regressor()), loader())
        return [path.name for path in Path("out").iterdir()]

    assert on_ranks(1, train) == [["checkpoint-8" if library == "huggingface" else "epoch=0-step=8.ckpt"]]
