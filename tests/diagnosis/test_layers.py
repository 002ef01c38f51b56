"""Faults in hand-written activations and in reparametrised weights are traced to their module."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests.support.faults import (
    Applies,
    around,
    assert_untouched,
    first_of_skips,
    halt_at_once,
    halt_of,
    line_of,
    root_of_squares,
    scaled,
)
from tests.support.training import NAN, Job, assert_same_bits, batches, layers, mlp, mse


def root_behind_where(x):
    return torch.where(x > 0, x.sqrt(), 0)


def fractional_power(x):
    return x**1.5


def log_in_place(x):
    return x.clone().log_()


def softplus(x):
    return (1 + x.exp()).log()


def swish(x):
    return x / (1 + (-x).exp())


def unit_length(x):
    return x / x.norm(dim=1, keepdim=True)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.clamp(min=0).sqrt())
        return root

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])


class NumpyLog(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with np.errstate(invalid="ignore"):
            return torch.from_numpy(np.log(x.detach().numpy()))

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    ("activation", "phase", "source", "says"),
    [
        (root_of_squares, "backward", line_of(root_of_squares, ".sqrt"), "Its input is exactly 0"),
        (root_behind_where, "backward", line_of(root_behind_where, ".sqrt"), "safe before `where`"),
        (fractional_power, "forward", line_of(fractional_power, "**"), "goes down to -"),
        (log_in_place, "forward", line_of(log_in_place, ".log_"), "goes down to -"),
        (Root.apply, "backward", line_of(Root, "gradient /"), "divisor is exactly 0"),
        (NumpyLog.apply, "forward", line_of(NumpyLog, "np.log"), "code outside PyTorch"),
    ],
)
def test_an_activation_that_never_works_halts(tmp_path, activation, phase, source, says):
    incident = halt_at_once(Job(around(activation)), tmp_path, batches(10))
    assert (incident.phase, incident.where, incident.source) == (phase, "act", source)
    assert says in incident.message


@pytest.mark.parametrize(
    ("activation", "factor", "phase", "says"),
    [
        (softplus, 500, "forward", "stable form"),
        (swish, 500, "backward", "stable form"),
        (unit_length, 0, "forward", "in 1 of 24 rows"),
    ],
)
def test_an_activation_that_fails_on_one_sample_skips_its_batch(tmp_path, activation, factor, phase, says):
    data = batches(12)
    data[6][0][1] *= factor
    incident = first_of_skips(lambda: Job(around(activation, bias=False)), tmp_path, data, (6,))
    assert (incident.phase, incident.where) == (phase, "act")
    assert says in incident.message


def test_a_nan_input_that_a_mask_keeps_from_the_loss_is_blamed_on_the_batch(tmp_path):
    data = batches(12)
    data[6][0][1] *= NAN
    masking = around(lambda x: torch.where(x > 0, x, 0))
    incident = first_of_skips(lambda: Job(masking), tmp_path, data, (6,))
    assert "of the batch does not reach the loss" in incident.message


def test_an_activation_that_fails_on_most_batches_halts_as_the_run_began(tmp_path):
    data, job = scaled(batches(20), 200), Job(around(softplus))
    data[1] = batches(1)[0]
    before = job.bits()
    incident = halt_of(job, tmp_path, data)
    assert (incident.phase, incident.where, job.actions[0]) == ("forward", "act", "skip")
    assert job.actions.count("lower_lr") <= 2
    assert_same_bits(job.bits(), before)


@pytest.mark.parametrize(
    "activation",
    [
        lambda x: torch.where(x > 0, x.clamp(min=1e-3).sqrt(), 0),
        lambda x: x * (1000 * x).detach().exp().clamp(max=1),
    ],
    ids=["safe root", "an infinity that is clamped"],
)
def test_a_sound_activation_is_left_alone(tmp_path, activation):
    assert_untouched(lambda: Job(around(activation)), tmp_path, batches(30))


def test_a_method_that_is_called_in_place_of_forward(tmp_path):
    class Flow(nn.Linear):
        def log_density(self, x):
            return F.linear(x, self.weight.log())

    job = Job(lambda: layers(flow=Flow(6, 1)), loss=lambda model, batch: mse(model.flow.log_density, batch))
    incident = halt_at_once(job, tmp_path, batches(5))
    assert (incident.phase, incident.where, incident.source) == ("forward", "flow", line_of(Flow, ".log()"))


def reparametrised(change, start=None):
    def make():
        model = mlp()
        if start is not None:
            nn.init.constant_(model.fc2.weight, start)
        change(model.fc2)
        return model

    return make


def as_a_root(layer):
    parametrize.register_parametrization(layer, "weight", Applies(torch.sqrt))


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    ("change", "where", "says"),
    [
        (parametrizations.weight_norm, "fc2.parametrizations.weight.0", "its norm, which is 0"),
        (parametrizations.spectral_norm, "fc2.parametrizations.weight.0", "divisor is exactly 0"),
        (nn.utils.weight_norm, "fc2", "its norm, which is 0"),
        (nn.utils.spectral_norm, "fc2", "divisor is exactly 0"),
    ],
)
def test_a_normalised_weight_that_starts_at_zero_halts(tmp_path, change, where, says):
    incident = halt_at_once(Job(reparametrised(change, start=0)), tmp_path, batches(10))
    assert (incident.phase, incident.where) == ("forward", where)
    assert says in incident.message


@pytest.mark.parametrize("change", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_skip_takes_back_the_power_iteration(tmp_path, change):
    def make():
        model = mlp()
        change(model.fc1)
        return model

    data = batches(12)
    data[2][0][1] = NAN
    assert first_of_skips(lambda: Job(make), tmp_path, data, (2,)).phase == "input"


def test_a_weight_that_trains_out_of_its_domain_halts_with_a_model_that_works(tmp_path):
    job, data = Job(reparametrised(as_a_root, start=0.25)), batches(100)
    incident = halt_of(job, tmp_path, data, {"checkpoint.every": 1000, "snapshot.time_share": 1})
    assert incident.step > 0
    assert (incident.phase, incident.where) == ("forward", "fc2.parametrizations.weight.0")
    assert mse(job.model, data[0]).isfinite()


def test_a_weight_that_the_step_computes_is_no_fault_of_the_input(tmp_path):
    def loss(model, batch):
        weights = {"fc1.weight": model.fc1.weight.sqrt()}
        return mse(lambda x: torch.func.functional_call(model, weights, x), batch)

    incident = halt_at_once(Job(mlp, loss=loss), tmp_path, batches(5))
    assert (incident.phase, incident.source) == ("forward", line_of(loss, "sqrt"))


def test_a_constraint_that_the_step_applies_after_the_update(tmp_path):
    class Constrained(Job):
        @torch.no_grad()
        def after_update(self):
            weight = self.model.fc2.weight.clamp_(min=0)
            weight.div_(weight.sum())

    incident = halt_at_once(Constrained(reparametrised(lambda _: None, start=-1)), tmp_path, batches(5))
    assert (incident.phase, incident.where) == ("optimizer", "fc2.weight")
    assert incident.source == line_of(Constrained, "div_")


def test_a_second_derivative_that_a_gradient_penalty_takes(tmp_path):
    def activation(x):
        return (x * (x > 0)) ** 1.5

    def loss(model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()

    incident = halt_at_once(Job(around(activation), loss=loss), tmp_path, batches(5))
    assert (incident.phase, incident.where, incident.source) == ("backward", "act", line_of(activation, "**"))
