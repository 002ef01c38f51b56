"""A run that may be healthy has no step repeated that leaves a trace, and SIGTERM ends every experiment."""

import os
import signal
from collections import deque

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler

from guard.endings import Preempted
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp


class Counting(Job):
    calls = 0

    def after_update(self):
        self.calls += 1


class Inbox(torch.utils.data.IterableDataset):
    def __init__(self, records):
        self.waiting = deque(records)

    def __iter__(self):
        while self.waiting:
            yield self.waiting.popleft()


def noisier_from(step, count):
    noise = torch.randn(count, 24, 1, generator=torch.Generator().manual_seed(1))
    return [(x, y + noise[place] * (place >= step)) for place, (x, y) in enumerate(batches(count))]


def test_a_rise_costs_no_call_of_the_step_no_record_and_no_gradients_memory(tmp_path):
    def keeping_gradients():
        job = Counting(mlp)
        job.optimizer.zero_grad = lambda: job.bare.zero_grad(set_to_none=False)
        return job

    job, held = keeping_gradients(), []
    bits = job.guarded(
        tmp_path, Inbox(noisier_from(90, 135)), body=lambda _: held.append(job.bare.fc1.weight.grad)
    )
    assert [(each.kind, each.actions) for each in job.incidents] == [("divergence", ())]
    assert job.calls == 135 and all(each is held[0] for each in held)
    assert_same_bits(bits, keeping_gradients().plain(noisier_from(90, 135)))


def test_a_step_that_appends_to_a_file_is_not_repeated_for_a_large_gradient(tmp_path):
    def append():
        with (tmp_path / "log").open("a") as log:
            log.write(".")

    data = batches(45)
    data[40][1].mul_(1e4)
    job = Job(mlp)
    job.after_update = append
    job.guarded(tmp_path, data)
    assert (tmp_path / "log").read_text() == "." * 45


@pytest.mark.parametrize("trace", ["counter", "file"])
def test_a_large_gradient_repeats_no_step_that_leaves_a_trace(tmp_path, trace):
    data = batches(45)
    data[40][1].mul_(1e4)
    with (tmp_path / "log").open("w") as log:
        job = Counting(mlp) if trace == "counter" else Job(mlp)
        if trace == "file":
            job.after_update = lambda: log.write(".")
        bits = job.guarded(tmp_path, data)
        assert (job.calls if trace == "counter" else log.tell()) == 45 and not job.actions
    assert_same_bits(bits, Job(mlp).plain(data))


def test_a_class_whose_module_is_no_string_does_not_keep_a_step_from_being_repeated(tmp_path):
    job = Job(mlp)
    job.helper = type("AsCythonMakesThem", (), {"__module__": property()})()
    data = batches(40)
    data[30] = (data[30][0], data[30][1] * 1e6)
    job.guarded(tmp_path, data)
    assert job.actions == ["skip"]


def test_a_step_whose_optimizer_hook_keeps_a_count_is_not_repeated(tmp_path):
    data = batches(45)
    data[40][1].mul_(1e4)
    job = Job(mlp)
    spent = []
    job.optimizer.register_step_post_hook(lambda *_: spent.append(1))
    job.guarded(tmp_path, data)
    assert len(spent) == 45


@pytest.mark.slow
def test_a_resume_on_three_ranks_is_exact_with_no_throwaway_step(tmp_path):
    def train(rank):
        data = batches(12, seed=rank)
        Counting().guarded(tmp_path, data, steps=6)
        resumed = Counting()
        assert_same_bits(resumed.guarded(tmp_path, data, steps=12), Counting().plain(data))
        return resumed.calls

    assert on_ranks(3, train) == [6] * 3


def signalled_in_replay(job, at):
    """Sends SIGTERM in that one of the runs of the step which the loop does not see. Returns their count."""
    runs, step = [0], job.step

    def counting(batch):
        runs[0] += 1
        if runs[0] - len(job.indices) == at + 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(batch)

    job.step = counting
    return lambda: runs[0] - len(job.indices)


def test_sigterm_ends_the_trials_and_saves_a_state_of_the_run(tmp_path):
    def jumping():
        return Job(
            lambda: nn.Linear(6, 1),
            lambda parameters: SGD(parameters, 0.1),
            schedule=lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 60 else 80),
        )

    job = jumping()
    unseen = signalled_in_replay(job, 15)
    with pytest.raises(Preempted):
        job.guarded(tmp_path, batches(110))
    assert unseen() <= 16
    saved_at = job.run.index
    assert saved_at <= 60
    assert_same_bits(job.bits()[:3], jumping().plain(batches(110)[:saved_at])[:3])


@pytest.mark.parametrize("lands", [False, True])
def test_sigterm_ends_a_diagnosis_and_the_resume_is_exact(tmp_path, lands):
    data, config, first = batches(30), {"snapshot.memory": 0}, Job()
    data[20][0][0, 0] = NAN
    if lands:  # so the step is taken back by training up from the first checkpoint
        first.after_update = lambda: first.run.index == 20 and first.bare.fc2.bias.detach().mul_(NAN)
    unseen = signalled_in_replay(first, 1)
    with pytest.raises(Preempted):
        first.guarded(tmp_path, data, config)
    assert unseen() <= 2
    assert_same_bits(Job().guarded(tmp_path, data, config), Job().plain(data, without={20}))
