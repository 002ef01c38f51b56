"""The last batch of an epoch may hold a single sample."""

import math

import pytest
import torch
from torch import nn

from tests.support.faults import around, assert_untouched, first_of_skips, halt_of
from tests.support.training import Job, batches, layers, mlp, mse, stateful_mlp


def epoch(length, last=1):
    return [*batches(length - 1), *batches(1, seed=1, size=last)]


class RunningVariance(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("variance", torch.ones(1))

    def forward(self, x):
        self.variance.lerp_(x.detach().var(0), 0.1)
        return x


def with_covariance(model, batch):
    centred = model(batch[0]) - model(batch[0]).mean()
    return mse(model, batch) + 0.01 * centred.square().sum() / (len(centred) - 1)


def against_the_others(model, batch):
    output = model(batch[0])
    similarity = (output @ output.T).masked_fill(torch.eye(len(output), dtype=torch.bool), -math.inf)
    return mse(model, batch) + 0.01 * similarity.logsumexp(1).mean()


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize(
    ("model", "loss", "phase", "where"),
    [
        (stateful_mlp, mse, "forward", "norm"),
        (around(lambda x: x / (x.var(0) + 1e-5).sqrt()), mse, "forward", "act"),
        (lambda: layers(body=mlp(), stats=RunningVariance()), mse, "forward", "stats"),
        (mlp, with_covariance, "loss", None),
        (mlp, against_the_others, "loss", None),
    ],
    ids=["batch norm", "variance", "only a buffer", "covariance", "no negatives"],
)
def test_a_single_sample_is_skipped_in_every_epoch(tmp_path, model, loss, phase, where):
    incident = first_of_skips(lambda: Job(model, loss=loss), tmp_path, epoch(12), (11, 23, 35), epochs=3)
    assert (incident.phase, incident.where) == (phase, where)
    assert "batch has 1 row, and the one before had 24" in incident.message
    assert "drop_last" in incident.message


def test_one_step_in_ten_may_be_skipped_for_good(tmp_path):
    first_of_skips(Job, tmp_path, epoch(10), range(9, 90, 10), epochs=9)


def test_more_than_that_halts(tmp_path):
    incident = halt_of(Job(), tmp_path, epoch(4), epochs=30)
    assert (incident.step, incident.where) == (23, "norm")
    assert "too many batches" in incident.message


@pytest.mark.parametrize(("model", "last"), [(mlp, 1), (stateful_mlp, 2)])
def test_a_short_batch_that_does_no_harm_is_trained_on(tmp_path, model, last):
    assert_untouched(lambda: Job(model), tmp_path, epoch(8, last), epochs=12)
