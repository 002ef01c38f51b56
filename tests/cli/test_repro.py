"""`guard repro`, with a function in the place of the command. test_repro_scripts.py starts real ones."""

import collections
import importlib
import io
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from guard import attach
from guard.runs.assignment import ASSIGNMENT_VARIABLE
from tests.support.cli import guard  # noqa: F401
from tests.support.trainers import Samples
from tests.support.training import NAN, Augmented, Job, assert_same_bits, batches, mlp, mse

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def repro(guard, monkeypatch):  # noqa: F811
    def repro(script, *options):
        def run_guarded(command, assignment):
            with monkeypatch.context() as patch:
                patch.setenv(
                    ASSIGNMENT_VARIABLE, assignment.replace(scratch=assignment.dir).model_dump_json()
                )
                patch.setattr(os, "_exit", sys.exit)
                script()

        monkeypatch.setenv("WANDB_MODE", "offline")
        monkeypatch.setattr("guard.exec.command.run_guarded", run_guarded)
        return guard("repro", "--name", "job", *options, "--", "script")

    return repro


def contents():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


class Knife(Job):
    """Fails at one step, and only with the very weights, batch and dropout mask of a plain run's."""

    def __init__(self, edge=None, **options):
        super().__init__(loss=self.distance, **options)
        self.edge, self.seen = edge, []

    def distance(self, model, batch):
        loss = mse(model, batch)
        self.seen.append(loss.item())
        gap = (loss - (self.edge or -1.0)).abs()
        return loss + 0 * gap.sqrt()


def knife(data, at, config=None, epochs=2, **options):
    plain = Knife(**options)
    plain.plain(data(), epochs=epochs)

    def script(edge=plain.seen[at]):
        job = Knife(edge, **options)
        job.guarded("runs", data(), config, epochs=epochs)
        return job

    assert [(each.step, each.actions) for each in script().incidents if each.actions] == [(at, ("skip",))]
    return script


def shuffled():
    return DataLoader(Augmented(), batch_size=12, shuffle=True)


def test_the_fault_comes_back_until_it_is_fixed_and_the_run_is_left_alone(repro):
    script = knife(shuffled, 11)
    before = contents()
    code, output = repro(script)
    assert code == 0, output
    assert "Step 11 of job: the fault came back" in output and "Exact: the weights are saved" in output
    assert "he backward pass of `sqrt`" in output and "test_repro.py:" in output
    code, output = repro(lambda: script(edge=None))
    assert code == 1 and "did not come back" in output and "Exact" in output
    assert contents() == before


def test_the_code_after_an_earlier_stage_gets_that_stages_weights(repro):
    seen = []

    def script():
        job, data = Job(), batches(12)
        data[9][1][0] = NAN
        run = job.watch("runs")
        list(run.train(job.step, data, steps=4))
        seen.append(job.bits())
        list(run.train(job.step, data, steps=12))

    script()
    assert repro(script)[0] == 0
    assert_same_bits(*seen)


@pytest.mark.slow
def test_a_batch_that_was_kept_out_is_read_from_the_data_again(repro):
    code, output = repro(knife(shuffled, 11, {"repro.include_data": False}))
    assert code == 0 and "Exact" in output and "read from the script's data" in output


@pytest.mark.slow
def test_weights_that_do_not_fit_are_trained_up_from_a_checkpoint_or_said_to_differ(repro):
    config = {"repro.max_size": 100_000, "checkpoint.every": 7, "checkpoint.keep": 9}
    script = knife(shuffled, 11, config, model=lambda: mlp(4000))
    code, output = repro(script)
    assert code == 0 and "Exact: the weights are trained up from the checkpoint of step 7" in output
    for checkpoint in sorted(Path("runs/job/checkpoints").glob("step-*"))[:-1]:
        shutil.rmtree(checkpoint)
    code, output = repro(script)
    assert code == 1 and "Not exact: the weights are those of the checkpoint of step 16, and 4 of 4" in output


@pytest.mark.slow
def test_a_frozen_base_is_left_to_the_script(repro):
    def tuned():
        model = torch.nn.Sequential(torch.nn.Linear(6, 8000).requires_grad_(False), torch.nn.Linear(8000, 1))
        torch.nn.init.zeros_(model[1].weight)
        model[1].tied = model[0].weight
        return model

    def gently(parameters):
        return torch.optim.SGD([each for each in parameters if each.requires_grad], lr=1e-4)

    code, output = repro(knife(shuffled, 5, {"repro.max_size": 150_000}, model=tuned, optimizer=gently))
    assert code == 0 and "Exact: the weights are saved with the step" in output


def poisoned(*places):
    data = batches(10)
    for place in places:
        data[place][0][3] = NAN
    return data


def test_the_step_is_chosen_and_cleaned_data_does_not_hide_the_fault(repro):
    Job().guarded("runs", poisoned(3, 8))

    def script():
        Job().guarded("runs", batches(2), steps=10)

    assert "Step 8 of job: the fault came back" in repro(script)[1]
    assert "Step 3 of job: the fault came back" in repro(script, "--step", 3)[1]
    code, output = repro(script, "--step", 4)
    assert code == 2 and "no reproduction of step 4 (it has: 3, 8)" in output


@pytest.mark.slow
def test_a_later_stage_gets_its_own_step_and_its_batch_keeps_its_type(repro):
    class Encoding(collections.UserDict):
        def pair(self):
            return self["x"], self["y"]

    def script():
        job = Job()
        run = job.watch("runs")
        first = [step.index for step in run.train(job.step, batches(4))]
        data = [Encoding(x=x, y=y) for x, y in poisoned(2)]
        return first, list(run.train(lambda two: job.step(two[0].pair()), data, accumulate=2))

    script()
    code, output = repro(script)
    assert code == 0 and "Step 5 of job" in output and "`batch[0]['x']` holds NaN in row 3" in output


@pytest.mark.slow
def test_a_fault_in_the_update_comes_with_the_optimizers_state(repro):
    class Fragile(torch.optim.SGD):
        def step(self):
            super().step()
            weight = self.param_groups[0]["params"][0]
            count = self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
            weight.data.mul_(torch.tensor(6.0 - count) / (6.0 - count))

    def script():
        Job(optimizer=lambda each: Fragile(each, lr=0.01)).guarded("runs", batches(9), {"mode": "halt"})

    with pytest.raises(Exception, match="step 5"):
        script()
    code, output = repro(script)
    assert code == 0 and "The update put NaN or inf into `fc1.weight`" in output and "Exact" in output


@pytest.mark.slow
def test_a_gradient_spike_is_judged_by_the_limit_of_that_time(repro):
    data = batches(70)
    data[65][1].mul_(1e6)
    Job().guarded("runs", data)
    code, output = repro(lambda: Job().guarded("runs", data))
    assert code == 0 and "gradient norm" in output


def debugged(repro, monkeypatch, script, *commands):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join([*commands, "continue\n"])))
    code, output = repro(script, "--pdb")
    assert code == 0, output
    return output


def test_pdb_stops_at_the_forward_call_whose_derivative_fails(repro, monkeypatch):
    def loss(model, batch):
        guess = model(batch[0])
        for turn in range(3):
            guess = guess + 0 * (guess * 0 + batch[1][0].abs() + (turn != 1)).sqrt()
        return F.mse_loss(guess, batch[1])

    data = batches(8)
    data[5][1][0] = 0
    Job(loss=loss).guarded("runs", data)
    output = debugged(repro, monkeypatch, lambda: Job(loss=loss).guarded("runs", data), "p 'turn', turn")
    assert "-> guess = guess + 0" in output and "('turn', 1)" in output


@pytest.mark.slow
def test_pdb_stops_where_a_batch_raised(repro, monkeypatch):
    def loss(model, batch):
        width = batch[0].shape[1]
        return mse(model, batch) + torch.ones(6).dot(batch[0][0]) * width * 0

    def script():
        data = batches(8)
        data[5] = torch.ones(24, 7), data[5][1]
        Job(loss=loss).guarded("runs", data)

    script()
    output = debugged(repro, monkeypatch, script, "up", "p 'width', width")
    assert "he step raised RuntimeError" in output and "('width', 7)" in output


def test_a_new_run_shows_none_of_an_old_runs(repro):
    Job().guarded("runs", poisoned(3))
    shutil.move("runs/job/repro", "kept")
    shutil.rmtree("runs")
    Job().guarded("runs", batches(10))
    shutil.move("kept", "runs/job/repro")
    code, output = repro(None)
    assert code == 2 and "has no reproduction" in output and "hand-written loop" in output


def test_what_cannot_be_a_reproduction_exits_2(repro):
    Job().guarded("runs", poisoned(3))
    Job().watch("runs", name="other")

    def broken(model, batch):
        raise KeyError("a typo")

    for script, words in [
        (lambda: None, "ended before it came to step 3"),
        (lambda: Job(mlp).guarded("runs", batches(10)), "not the script of the run"),
        (lambda: Job().watch("runs", name="other"), "begins with the run 'other'"),
        (lambda: Job(loss=broken).guarded("runs", batches(10)), "which it did not in the run"),
    ]:
        code, output = repro(script)
        assert code == 2 and words in output
    min(Path("runs/job/repro").iterdir()).write_bytes(b"PK")
    code, output = repro(lambda: Job().watch("runs"))
    assert code == 2 and "is damaged" in output


def test_a_file_of_version_1_still_runs(repro):
    shutil.copytree(FIXTURES / "repro_v1", "runs")
    code, output = repro(lambda: Job().guarded("runs", batches(10)))
    assert code == 0 and "holds NaN in row 3" in output and "nothing was saved to check them by" in output


@pytest.mark.slow
@pytest.mark.extra
@pytest.mark.parametrize("library", ["huggingface", "lightning"])
def test_a_trainer_is_trained_up_from_a_checkpoint_and_its_batch_is_read_again(repro, library):
    support = importlib.import_module(f"tests.support.{library}")

    def script():
        data = Samples(poisoned=[9, 41], jitter=0.01)
        if library == "huggingface":
            trainer = support.make_trainer("out", data, kind=support.InOrder, gradient_accumulation_steps=2)
            train = trainer.train
        else:
            trainer = support.make_trainer("out")
            train = partial(trainer.fit, support.Regressor(), support.loader(data, shuffle=True))
        config = {"repro.include_data": False, "checkpoint.every": 1000, "checkpoint.keep": 99}
        run = attach(trainer, name="job", config=config)
        train()
        return run

    second = script().incidents[1]  # the way to it leads over a skipped step
    for weights in Path("runs/job/repro").glob("*.weights.pt"):
        weights.unlink()
    code, output = repro(script, "--step", second.step)
    assert code == 0 and f"sample {second.samples[0]}" in output, output
    assert "Exact: the weights are trained up" in output and "read from the script's data" in output, output
