"""Recomputed steps find a rank whose results are wrong but finite, and harm no healthy run."""

import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import guard
from guard_agents.diagnosis import recompute
from tests.support.ranks import on_ranks
from tests.support.training import CountsRuns, Job, assert_same_bits, batches, layers, mlp, mse

EVERY_FIVE = {"recompute_every": 5}


def wrong_backward(is_wrong):
    luck = random.Random(0)

    def loss_of(model, batch):
        loss = mse(model, batch)
        if is_wrong(batch) and luck.random() < 0.9:
            loss.register_hook(lambda gradient: gradient * (1 + 1e-4 * luck.random()))
        return loss

    return loss_of


def test_a_failing_rank_is_convicted_and_the_run_goes_back_to_the_last_clean_check(tmp_path):
    def scenario(rank):
        data = batches(40, rank)
        expected, healthy = Job().plain(data), Job()
        assert_same_bits(healthy.guarded(tmp_path / "healthy", data, EVERY_FIVE), expected)
        assert healthy.incidents == []

        expected = Job().plain(data, steps=20)
        failing = Job(loss=wrong_backward(lambda _: rank == 1 and failing.run.index > 20))
        with pytest.raises(guard.Halted) as halt:
            failing.guarded(tmp_path / "failing", data, EVERY_FIVE | {"checkpoint.every": 10})
        assert_same_bits(failing.bits(), expected)
        return halt.value.incident

    incident, _ = on_ranks(2, scenario)
    assert (incident.kind, incident.rank, incident.actions) == ("faulty_host", 1, ("rollback", "halt"))
    assert "passed was at step 20" in incident.message
    assert "as does rank 0 on the same batch" in incident.message


def test_a_batch_that_repeats_on_no_rank_clears_its_rank(tmp_path):
    def scenario(rank):
        data = batches(20, rank)
        data[10][0][0, 0] = 4.25 if rank == 1 else 0.0
        job = Job(loss=wrong_backward(lambda batch: batch[0][0, 0] == 4.25))
        job.guarded(tmp_path, data, EVERY_FIVE)
        return [(each.kind, each.actions) for each in job.incidents]

    assert on_ranks(2, scenario)[0] == [("not_repeatable", ())]


def test_rounding_on_one_rank_convicts_no_host_in_any_type(tmp_path):
    def train(rank, dtype):
        luck = random.Random(0)

        def loss_of(model, batch):
            with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
                output = model(batch[0])
            if rank == 1 and job.run.index > 10:  # some elements are off in their last place
                signs = output.new_tensor([[luck.choice([-1, 0, 1])] for _ in output])
                output = output + (output * signs * torch.finfo(dtype).eps).detach()
            return (output.float() - batch[1]).square().mean()

        job = Job(loss=loss_of)
        job.guarded(tmp_path / str(dtype), batches(30, rank), {"recompute_every": 2})
        return job.incidents

    def scenario(rank):
        return [train(rank, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]

    assert on_ranks(2, scenario) == [[[], [], []]] * 2


def pure(job):
    return lambda batch: mse(job.model, batch)


def fetching(job):
    stream = iter(batches(100, seed=1))
    return lambda batch: mse(job.model, next(stream))


def counting(job):
    def loss(batch):
        seen[0] += 1
        return mse(job.model, batch) / seen[0]

    seen = [0]
    return loss


def drawing(job):
    luck = np.random.default_rng(0)
    return lambda batch: mse(job.model, batch) * luck.uniform(0.9, 1.1)


def averaging(job):
    teacher = layers(fc=nn.Linear(6, 1))
    return lambda batch: mse(job.model, (batch[0], batch[1] + teacher.fc.bias.data.mul_(0.9).add_(0.1)))


def with_unwatched_scheduler(job):
    other = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    weight = torch.optim.lr_scheduler.ExponentialLR(other, 0.9)
    other.step()
    return lambda batch: weight.step() or mse(job.model, batch) * weight.get_last_lr()[0]


def counting_in_a_module(job):
    def loss(batch):
        settings.seen += 1
        return mse(job.model, batch) / settings.seen

    settings = types.ModuleType("settings")
    settings.__file__, settings.seen = "settings.py", 0
    return loss


def counting_in_a_base_class(job):
    class Base:
        seen = 0

    class Loss(Base):
        def __call__(self, batch):
            type(self).__base__.seen += 1
            return mse(job.model, batch) / self.seen

    return Loss()


def counting_in_a_slot(job):
    class Loss:
        __slots__ = ("seen",)

        def __call__(self, batch):
            self.seen = getattr(self, "seen", 0) + 1
            return mse(job.model, batch) / self.seen

    return Loss()


def with_memory_bank(job):
    bank = torch.ones(1000, 128)
    return lambda batch: mse(job.model, batch) * bank.data[-1].mul_(0.9)[0].item()


IMPURE = [
    fetching,
    counting,
    drawing,
    averaging,
    with_unwatched_scheduler,
    counting_in_a_module,
    counting_in_a_base_class,
    counting_in_a_slot,
    with_memory_bank,
]


@pytest.mark.parametrize(("make", "runs"), [(pure, 14), *((each, 12) for each in IMPURE)])
def test_by_default_only_a_step_that_changes_nothing_of_the_scripts_is_recomputed(
    tmp_path, monkeypatch, make, runs
):
    monkeypatch.setattr(recompute, "DEFAULT_EVERY", 7)

    def train(loop):
        job = Job(mlp)
        loss_of, optimizer = make(job), job.optimizer

        def step(batch):
            optimizer.zero_grad()
            (loss := loss_of(batch)).backward()
            optimizer.step()
            return loss

        counter = CountsRuns()
        counter.runs = 0
        with optimizer.register_step_post_hook(lambda *_: setattr(counter, "runs", counter.runs + 1)):
            loop(job, step)
        return job.bits(), counter.runs

    expected, _ = train(lambda job, step: list(map(step, batches(12))))
    bits, calls = train(lambda job, step: list(job.watch(tmp_path).train(step, batches(12))))
    assert_same_bits(bits, expected)
    assert calls == runs


def test_by_default_a_step_that_edits_its_numpy_batch_is_not_recomputed(tmp_path, monkeypatch):
    monkeypatch.setattr(recompute, "DEFAULT_EVERY", 7)

    def loss(model, batch):
        batch[0][:] *= 0.5
        return mse(model, [torch.tensor(each) for each in batch])

    def data():
        return [[each.numpy() for each in batch] for batch in batches(12)]

    expected = Job(mlp, loss=loss).plain(data())
    assert_same_bits(Job(mlp, loss=loss).guarded(tmp_path, data()), expected)


def test_a_scripts_own_randomness_is_told_once_and_ends_the_checks(tmp_path):
    luck, calls = random.Random(0), []

    def noisy(model, batch):
        calls.append(job.run.index)
        return mse(model, batch) * (1 + luck.random())

    job = Job(loss=noisy)
    job.guarded(tmp_path, batches(30), EVERY_FIVE)
    assert [(each.kind, each.host, each.count) for each in job.incidents] == [("not_repeatable", None, 1)]
    assert len(calls) == 33
