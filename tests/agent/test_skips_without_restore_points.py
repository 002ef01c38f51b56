"""With no room for a snapshot, a skip still trains nothing again, however the update is made."""

import threading

import pytest
import torch

from guard_agents.data import trail
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp, mse, once

NO_SNAPSHOTS = {"snapshot.memory": 0}


class Counted(Job):
    runs = 0

    def step(self, batch):
        self.runs += 1
        return super().step(batch)


class ThreeOptimizers(Job):
    """No batch reaches the first two, so they would update before the third sees a fault."""

    def __init__(self, between=lambda parameters: None):
        super().__init__(mlp)
        self.sides = torch.nn.ParameterList([torch.ones(3), torch.ones(2)])
        self.early = [torch.optim.Adam([side], 1e-2) for side in self.sides]
        self.extras, self.between = [self.sides, *self.early], between
        self.counter = threading.Event()  # the guard does not look into it for state of the script's
        self.counter.runs = 0

    @property
    def runs(self):
        return self.counter.runs

    def step(self, batch):
        self.counter.runs += 1
        for optimizer in (*self.early, self.optimizer):
            optimizer.zero_grad()
        loss = self.loss(self.model, batch) + sum(side.square().sum() for side in self.sides)
        loss.backward()
        for optimizer in self.early:
            optimizer.step()
        self.between(list(self.model.parameters()))
        self.optimizer.step()
        return loss


def fused(kind, **options):
    return lambda: Counted(mlp, lambda weights: kind(weights, lr=1e-2, fused=True, **options), scale=64.0)


def clipped():
    return ThreeOptimizers(lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 1.0))


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (ThreeOptimizers, NAN),
        (ThreeOptimizers, 1e6),
        (clipped, NAN),
        (fused(torch.optim.AdamW), NAN),
        (fused(torch.optim.SGD), NAN),
        (fused(torch.optim.SGD, momentum=0.9), NAN),
    ],
)
def test_a_skip_takes_a_few_runs_of_the_step(tmp_path, make, error):
    job, data = make(), batches(24)
    data[20][1][0] += error
    assert_same_bits(job.guarded(tmp_path, data, NO_SNAPSHOTS), make().plain(data, without=(20,)))
    assert job.actions == ["skip"]
    assert job.runs <= len(data) + 3


def test_a_spike_that_the_script_clips_later_is_not_vetoed(tmp_path):
    job, data = clipped(), batches(24)
    data[20][1][0] += 1e3
    assert_same_bits(job.guarded(tmp_path, data), clipped().plain(data))
    assert job.actions == []


def test_a_gradient_that_the_script_mends_later_loses_no_step(tmp_path):
    def make():
        job = ThreeOptimizers(lambda parameters: [each.grad.nan_to_num_() for each in parameters])
        job.loss = lambda model, batch: mse(model, batch) + (model.fc2.bias * batch[2]).square().sqrt().sum()
        return job

    job, data = make(), [(*batch, float(at not in (8, 12))) for at, batch in enumerate(batches(16))]
    assert_same_bits(job.guarded(tmp_path, data), make().plain(data))
    assert job.actions == ["retry"]


def test_a_replay_from_a_distant_checkpoint_draws_what_the_loop_drew(tmp_path, monkeypatch):
    monkeypatch.setattr(trail, "USUAL_LENGTH", 5)

    def body(index):
        torch.rand(1 + index % 3)

    job, is_first = Job(), once()
    job.after_update = lambda: job.run.index == 25 and is_first() and job.bare.fc1.weight.data.mul_(NAN)
    bits = job.guarded(tmp_path, batches(30), {"snapshot.memory": 0, "checkpoint.every": 1000}, body)
    assert job.actions == ["retry"]
    assert_same_bits(bits, Job().plain(batches(30), body=body))
