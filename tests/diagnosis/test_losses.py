"""Faults in the loss function are skipped, cured or halted on, and each is traced to its line."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.faults import (
    adam_at,
    around,
    assert_untouched,
    classes,
    first_of_skips,
    halt_at_once,
    halt_of,
    line_of,
)
from tests.support.training import NAN, Job, batches, layers, mlp, mse


def pairwise_distances(model, batch):
    points = model(batch[0])
    return (points[:, None] - points[None]).square().sum(2).sqrt().mean()


def unconstrained_variance(model, batch):
    mean, variance, _ = model(batch[0]).unbind(1)
    return (variance.log() + (mean - batch[1]) ** 2 / variance).mean()


def kl_from_one_hot(model, batch):
    target = F.one_hot(batch[1], 3).float()
    log_target = target.log()
    return (target * (log_target - model(batch[0]).log_softmax(1))).sum(1).mean()


def cold_contrastive(model, batch):
    points = F.normalize(model(batch[0]), dim=1)
    similarity = (points @ points.T / 0.01).exp()
    return -(similarity.diag() / similarity.sum(1)).log().mean()


def masked_logits(model, batch):
    return model(batch[0]).masked_fill(torch.arange(3) == 2, -math.inf)


def entropy_over_a_mask(model, batch):
    logits = masked_logits(model, batch)
    return (logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


@pytest.mark.parametrize(
    ("loss", "phase", "operation", "line", "says"),
    [
        (pairwise_distances, "backward", "sqrt", "sqrt", "epsilon inside the root"),
        (unconstrained_variance, "loss", "log", ".log()", "goes down to -"),
        (kl_from_one_hot, "loss", "log", ".log()", "exactly 0"),
        (cold_contrastive, "loss", "exp", ".exp()", "Its input reaches 100"),
        (entropy_over_a_mask, "loss", "mul", "softmax", "Mask with a finite value"),
    ],
)
def test_a_loss_that_never_works_halts(tmp_path, loss, phase, operation, line, says):
    incident = halt_at_once(Job(around(F.relu, 3), loss=loss), tmp_path, classes(10))
    assert (incident.phase, incident.where, incident.operation) == (phase, None, operation)
    assert incident.source == line_of(loss, line)
    assert says in incident.message


def with_missing_targets():
    data = batches(30)
    for _, y in data:
        y[::8] = NAN
    return data


def test_missing_targets_that_are_masked_too_late(tmp_path):
    def loss(model, batch):
        return (model(batch[0]) - batch[1]).square().nanmean()

    incident = halt_at_once(Job(mlp, loss=loss), tmp_path, with_missing_targets())
    assert incident.phase == "backward"
    assert "`batch[1]` holds NaN in rows 0, 8, 16 of 24" in incident.message


def test_missing_targets_that_are_masked_in_time_are_healthy(tmp_path):
    def loss(model, batch):
        known = ~batch[1].isnan()
        return F.mse_loss(model(batch[0])[known], batch[1][known])

    assert_untouched(lambda: Job(mlp, loss=loss), tmp_path, with_missing_targets())


def test_masked_classes_are_healthy_and_not_blamed_for_another_fault(tmp_path):
    def loss(model, batch):
        return F.cross_entropy(masked_logits(model, batch), batch[1])

    data = classes(12)
    data[7][1].fill_(-100)
    incident = first_of_skips(lambda: Job(around(F.relu, 3), loss=loss), tmp_path, data, (7,))
    assert (incident.phase, incident.operation) == ("loss", "nll_loss")
    assert "Every label is ignored" in incident.message


def over_positives(model, batch):
    chosen = batch[1] > 0
    return F.mse_loss(model(batch[0])[chosen], batch[1][chosen])


def relative_error(model, batch):
    return ((model(batch[0]) - batch[1]) / batch[1].abs().ceil()).square().mean()


def weighted_rmse(model, batch):
    return ((model(batch[0]) - batch[1]) * batch[1].sign()).square().mean().sqrt()


def whitened(model, batch):
    return mse(model, batch) / torch.linalg.cholesky(batch[1].T @ batch[1]).sum()


@pytest.mark.parametrize(
    ("loss", "phase", "line", "says"),
    [
        (over_positives, "loss", "mse_loss", "Its input is empty"),
        (relative_error, "loss", "return", "divisor is exactly 0"),
        (weighted_rmse, "backward", "sqrt", "no derivative at 0"),
        (whitened, "loss", "cholesky", "multiple of the identity"),
    ],
)
def test_a_loss_that_fails_on_one_batch_skips_it(tmp_path, loss, phase, line, says):
    data = batches(12)
    data[7][1].zero_()
    incident = first_of_skips(lambda: Job(mlp, loss=loss), tmp_path, data, (7,))
    assert (incident.phase, incident.source) == (phase, line_of(loss, line))
    assert says in incident.message


def test_a_loss_that_fails_on_every_fourth_batch_halts_with_the_rate_left_alone(tmp_path):
    data, job = batches(60), Job(mlp, loss=over_positives)
    for _, y in data[3::4]:
        y.zero_()
    assert "too many batches" in halt_of(job, tmp_path, data).message
    assert job.actions == ["skip"] * 5 + ["halt"]


def test_a_loss_inside_the_model_is_still_the_loss(tmp_path):
    class Regressor(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x, y):
            return self.log_loss(self.body(x), y)

        def log_loss(self, output, y):
            return (output - y).log().mean()

    job = Job(lambda: layers(net=Regressor()), loss=lambda model, batch: model.net(*batch))
    incident = halt_at_once(job, tmp_path, batches(5))
    assert (incident.phase, incident.where) == ("loss", "net")


def bce_by_hand(model, batch):
    probability, y = model(batch[0])[:, 0].sigmoid(), batch[1]
    return -(y * (probability + 1e-12).log() + (1 - y) * (1 - probability + 1e-12).log()).mean()


def test_an_epsilon_that_rounds_away_in_fp16_is_cured_and_the_skips_are_given_back(tmp_path):
    def loss(model, batch):
        with torch.autocast("cpu", dtype=torch.float16):
            return bce_by_hand(model, batch)

    job = Job(mlp, adam_at(3e-2), loss, scale=1024.0)
    job.guarded(tmp_path, classes(60))
    assert job.actions[0] == "skip"
    assert job.actions[-2:] == ["rollback", "change_precision"]
    assert (job.incidents[-1].phase, job.incidents[-1].operation) == ("loss", "log")
    assert set(job.indices) == set(range(60))


def test_a_scale_that_collapses_on_an_infinite_derivative_halts(tmp_path):
    incident = halt_of(Job(around(F.relu, 3), loss=pairwise_distances, scale=1024.0), tmp_path, classes(80))
    assert (incident.kind, incident.phase, incident.operation) == ("scale_collapse", "backward", "sqrt")


def test_a_bad_batch_is_not_put_down_to_a_recent_jump_in_the_rate(tmp_path):
    def jumping(optimizer):
        return torch.optim.lr_scheduler.ConstantLR(optimizer, 0.1, total_iters=4)

    data = batches(10)
    data[7][0][0] = NAN
    incident = first_of_skips(lambda: Job(mlp, schedule=jumping), tmp_path, data, (7,))
    assert incident.message.endswith("in the dataset or its preprocessing.")


def test_a_bad_value_made_ahead_of_the_model_is_an_input_fault(tmp_path):
    def loss(model, batch):
        x = batch[0] / batch[0].abs().amax(1, keepdim=True)
        return F.mse_loss(model(x), batch[1])

    data = batches(10)
    data[4][0][5] = 0
    incident = first_of_skips(lambda: Job(mlp, loss=loss), tmp_path, data, (4,))
    assert (incident.phase, incident.source) == ("input", line_of(loss, "amax"))
