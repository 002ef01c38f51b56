"""A sign of damage starts a race, which cures a harmed run and leaves no trace in a healthy one."""

import random
import signal
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.utils.data import DataLoader, TensorDataset

import guard
from guard.coordinator.history import load_history
from guard.runs.assignment import SIGTERM_SEEN
from guard.runs.run_folder import RunFolder
from guard_agents.diagnosis.damage_watch import DamageWatch
from tests.support import damage
from tests.support.damage import (
    DEADLY_RATE,
    SOUND_RATE,
    healthy_job_with_a_sign,
    held_out_loss,
    job_at,
    labelled,
)
from tests.support.ranks import on_ranks
from tests.support.training import CountsRuns, Job, assert_same_bits

STEPS = 80


class Counted(CountsRuns, Job):
    def before_update(self):
        self.runs += 1


def signs(job):
    return [incident for incident in job.incidents if incident.kind == "damage"]


def settings(folder):
    return RunFolder(folder, "job").read_record().overrides.latest


def test_dying_units_are_cured_by_a_lower_rate_with_a_warm_up(tmp_path):
    data, job, plain = labelled(STEPS), job_at(DEADLY_RATE, kind=Counted), job_at(DEADLY_RATE)
    plain.plain(data)
    job.guarded(tmp_path, data)
    assert signs(job)[0].actions == ("rollback", "lower_lr") and signs(job)[0].where in ("act1", "act2")
    assert held_out_loss(job.bare) < 0.6 * held_out_loss(plain.bare)
    assert settings(tmp_path).value("warm_up") == [0, 30]


def test_the_time_of_a_race_that_is_won_counts_as_a_recovery(tmp_path, monkeypatch):
    def examine(*arguments):
        began = time.time()
        fault = original(*arguments)
        seconds.append(time.time() - began)
        return fault

    seconds, original = [], DamageWatch.examine
    monkeypatch.setattr(DamageWatch, "examine", examine)
    job_at(DEADLY_RATE).guarded(tmp_path, labelled(STEPS))
    assert load_history(tmp_path, "job").totals.recovery_seconds >= seconds[0]


def test_going_on_from_the_winner_gives_the_bits_of_training_its_steps_again(tmp_path):
    data, skipping = labelled(STEPS), job_at(DEADLY_RATE)
    bits = skipping.guarded(tmp_path / "skipping", data, epochs=1)
    retraining = job_at(DEADLY_RATE)
    assert_same_bits(retraining.guarded(tmp_path / "again", data, epochs=1, on_epoch_end=id), bits)
    assert len(skipping.indices) == len(retraining.indices) - signs(skipping)[0].step


def loader(**options):
    return DataLoader(TensorDataset(*damage.samples(32 * 27)), 32, shuffle=True, **options)


@pytest.mark.parametrize(
    "make_data",
    [
        lambda: labelled(27),
        loader,
        lambda: lambda epoch: labelled(27, seed=epoch),
        pytest.param(lambda: loader(num_workers=1, persistent_workers=True), marks=pytest.mark.slow),
    ],
    ids=["list", "loader", "function", "workers"],
)
def test_a_healthy_run_wins_its_race_and_keeps_its_bits_and_output(tmp_path, caplog, make_data):
    expected = healthy_job_with_a_sign().plain(make_data(), epochs=3, body=lambda index: torch.rand(1))
    job = healthy_job_with_a_sign(Counted)
    assert_same_bits(job.guarded(tmp_path, make_data(), epochs=3, body=lambda index: torch.rand(1)), expected)
    assert job.indices == list(range(81)) and 81 + 50 < job.runs <= 81 + 400
    assert [(sign.where, sign.actions) for sign in signs(job)] == [("branch.act", ())]
    assert not caplog.text


def test_a_counter_is_held_still_in_a_race_and_put_back(tmp_path, capfd):
    class Logging(Counted):
        count = 0

        def after_update(self):
            self.count += 1
            if self.count == 75:
                print("step 75")

    job = healthy_job_with_a_sign(Logging)
    job.guarded(tmp_path, labelled(STEPS))
    assert job.runs > STEPS and job.count == STEPS and capfd.readouterr().out == "step 75\n"


def test_what_a_step_does_too_seldom_to_be_seen_is_put_back_after_a_race(tmp_path):
    class Seldom(Counted):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.history, self.total, self.array = [], torch.zeros(()), np.zeros(2)
            self.generator = random.Random(0)

        def after_update(self):
            if self.scheduler.last_epoch in (1, 65):
                self.history.append(self.generator.random())
                self.total += 1
                self.array += 1
            if self.scheduler.last_epoch == 65:
                self.bare.main.fc.requires_grad_(False)

    plain = healthy_job_with_a_sign(Seldom)
    expected = plain.plain(labelled(STEPS))
    job = healthy_job_with_a_sign(Seldom)
    assert_same_bits(job.guarded(tmp_path, labelled(STEPS)), expected)
    assert job.runs > STEPS + 50
    assert (job.history, job.total.item(), job.array.tolist()) == (plain.history, 2, [2, 2])


class KeepsAList(Counted):
    def after_update(self):
        vars(self).setdefault("history", []).append(0.5)


class ScalesInPlace(Counted):
    def step(self, batch):
        batch[0].mul_(1.01)
        return super().step(batch)


class LogsNowAndThen(Counted):
    def after_update(self):
        if self.run is not None and self.run.index % 1000 == 0:
            print("a line for the log")


class LogsOnce(Counted):
    def after_update(self):
        if self.scheduler.last_epoch == 2:
            print("a line for the log")


class ShufflesInSetEpoch:
    def __init__(self):
        self.batches = labelled(STEPS)

    def set_epoch(self, epoch):
        random.shuffle(self.batches)

    def __iter__(self):
        return iter(self.batches)


class OwnGenerator(TensorDataset):
    generator = None

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 0.01 * self.generator.random(), label


def shuffled_in_place():
    batches = labelled(STEPS)

    def of_epoch(epoch):
        random.shuffle(batches)
        return batches

    return of_epoch


def with_own_generator():
    dataset = OwnGenerator(*damage.samples(32 * STEPS))
    dataset.generator = random.Random(0)
    return DataLoader(dataset, 32)


@pytest.mark.parametrize(
    ("kind", "make_data", "config"),
    [
        (KeepsAList, lambda: labelled(STEPS), {}),
        (ScalesInPlace, lambda: labelled(STEPS), {}),
        (LogsNowAndThen, lambda: labelled(STEPS), {}),
        (LogsOnce, lambda: labelled(STEPS), {}),
        (Counted, ShufflesInSetEpoch, {}),
        (Counted, lambda: iter(labelled(STEPS)), {}),
        (Counted, with_own_generator, {}),
        (Counted, shuffled_in_place, {}),
        (Counted, lambda: labelled(STEPS), {"race_steps": 0}),
        (Counted, lambda: labelled(STEPS), {"search": True}),
        (Counted, lambda: labelled(STEPS), {"mode": "halt"}),
        (Counted, lambda: labelled(STEPS), {"mode": "observe"}),
    ],
)
def test_where_no_race_may_run_a_sign_is_a_warning_that_names_the_layer(
    tmp_path, caplog, kind, make_data, config
):
    expected = healthy_job_with_a_sign(kind).plain(make_data())
    job = healthy_job_with_a_sign(kind)
    assert_same_bits(job.guarded(tmp_path, make_data(), config), expected)
    assert job.runs == STEPS and not job.actions and signs(job)[0].where == "branch.act"
    assert "`branch.act`" in caplog.text


def test_a_model_that_has_died_in_a_blow_up_needs_no_race(tmp_path):
    job = job_at(DEADLY_RATE, kind=KeepsAList)
    job.guarded(tmp_path, labelled(STEPS))
    assert signs(job)[0].actions == ("rollback", "lower_lr") and job.runs == len(job.indices)
    assert held_out_loss(job.bare) < 0.8


def test_no_race_decides_where_the_objective_hangs_on_a_counter(tmp_path):
    class Annealed(Counted):
        count = 0

        def step(self, batch):
            self.count += 1
            return super().step(batch) * (1 + 1 / self.count)

    expected = healthy_job_with_a_sign(Annealed).plain(labelled(STEPS))
    job = healthy_job_with_a_sign(Annealed)
    assert_same_bits(job.guarded(tmp_path, labelled(STEPS)), expected)
    assert job.runs == STEPS + 1 and signs(job) and not job.actions


def test_sigterm_ends_a_race_and_the_run_resumes_to_the_same_bits(tmp_path):
    class Preempted(Counted):
        def after_update(self):
            if self.runs == 70:
                SIGTERM_SEEN.set()

    data = labelled(STEPS)
    expected = healthy_job_with_a_sign().plain(data)
    job = healthy_job_with_a_sign(Preempted)
    try:
        with pytest.raises(SystemExit):
            job.guarded(tmp_path, data)
    finally:
        SIGTERM_SEEN.clear()
    assert job.runs <= 71 and len(job.indices) < 70
    assert_same_bits(healthy_job_with_a_sign().guarded(tmp_path, data), expected)


@pytest.fixture
def handle_signal():
    earlier = {}
    yield lambda number, handler: earlier.setdefault(number, signal.signal(number, handler))
    for number, handler in earlier.items():
        signal.signal(number, handler)


def job_signalled_in_its_race(number):
    class Signalled(Counted):
        def after_update(self):
            if self.runs == 70:
                signal.raise_signal(number)

    return healthy_job_with_a_sign(Signalled)


def test_a_handler_that_saves_on_a_signal_in_a_race_gets_the_runs_own_state(tmp_path, handle_signal):
    job, data, saved = job_signalled_in_its_race(signal.SIGUSR1), labelled(STEPS), []
    handle_signal(signal.SIGUSR1, lambda *_: saved.append((len(job.indices), job.bits())))
    assert_same_bits(job.guarded(tmp_path, data), healthy_job_with_a_sign().plain(data))
    ((steps, bits),) = saved
    assert steps < 70
    assert_same_bits(bits, healthy_job_with_a_sign().plain(data, steps=steps))


def test_a_race_does_not_swallow_the_error_of_a_time_limit(tmp_path, handle_signal):
    def time_is_up(*_):
        raise TimeoutError

    job, data = job_signalled_in_its_race(signal.SIGVTALRM), labelled(STEPS)
    handle_signal(signal.SIGVTALRM, time_is_up)
    with pytest.raises(TimeoutError):
        job.guarded(tmp_path, data)
    assert_same_bits(job.bits(), healthy_job_with_a_sign().plain(data, steps=len(job.indices)))


def test_reading_layers_leaves_a_tensor_subclass_its_own_attention(tmp_path):
    def loss(model, batch):
        hidden = model(batch[0]).view(2, 1, 16, -1)
        mask = causal_lower_right(4, 16)
        return F.scaled_dot_product_attention(hidden[:, :, -4:], hidden, hidden, mask).square().mean()

    expected = Job(damage.classifier, loss=loss).plain(labelled(8))
    job = Job(damage.classifier, loss=loss)
    assert_same_bits(job.guarded(tmp_path, labelled(8)), expected)


def test_a_sound_rate_shows_no_sign(tmp_path):
    job = job_at(SOUND_RATE, kind=Counted)
    job.guarded(tmp_path, labelled(STEPS))
    assert job.runs == STEPS and not job.incidents


def test_a_model_that_is_dead_at_every_rate_halts(tmp_path):
    job = job_at(DEADLY_RATE * 200)
    with pytest.raises(guard.Halted):
        job.guarded(tmp_path, labelled(150))


def test_a_blow_up_at_the_start_names_inputs_that_are_large(tmp_path):
    job = Job(lambda: torch.nn.Linear(6, 1), lambda weights: torch.optim.SGD(weights, 0.1))
    data = [(torch.randn(8, 6) * 500, torch.randn(8, 1)) for _ in range(30)]
    with pytest.raises(guard.Halted, match=r"`batch\[0\]`"):
        job.guarded(tmp_path, data)


def race_on_a_rank(rank, folder):
    data = labelled(STEPS, seed=rank)
    expected = healthy_job_with_a_sign().plain(data)
    healthy = healthy_job_with_a_sign(Counted)
    assert_same_bits(healthy.guarded(folder / "healthy", data), expected)
    harmed = job_at(DEADLY_RATE)
    harmed.guarded(folder / "harmed", data)
    return healthy.runs > STEPS, healthy.actions, harmed.actions[:2], held_out_loss(harmed.bare) < 0.8


@pytest.mark.slow
def test_ranks_race_together(tmp_path):
    assert on_ranks(2, race_on_a_rank, tmp_path) == [(True, [], ["rollback", "lower_lr"], True)] * 2
