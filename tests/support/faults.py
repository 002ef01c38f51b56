"""Models and data with real faults in them, and ways to check how a guarded run ends."""

import inspect
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import guard
from tests.support.training import assert_same_bits, batches, layers


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(activation, outputs=1, bias=True):
    """Makes an MLP whose module `act` is this function."""
    return lambda: layers(
        fc1=nn.Linear(6, 24, bias=bias), act=Applies(activation), fc2=nn.Linear(24, outputs)
    )


def sgd(lr, **options):
    return lambda parameters: torch.optim.SGD(parameters, lr=lr, **options)


def adam_at(lr):
    return lambda parameters: torch.optim.Adam(parameters, lr=lr)


def classes(count):
    return [(x, (y[:, 0] > 0).long()) for x, y in batches(count)]


def scaled(data, factor):
    return [(x * factor, y) for x, y in data]


def root_of_squares(x):
    """Finite everywhere, with no derivative where ReLU gives 0."""
    return (x * (x > 0)).square().sqrt()


def overflowing_mlp():
    """Its activations fit in bf16 and not in fp16."""
    model = layers(
        up=nn.Linear(6, 24),
        act=nn.ReLU(),
        down=nn.Linear(24, 16),
        norm=nn.LayerNorm(16),
        head=nn.Linear(16, 1),
    )
    with torch.no_grad():
        model.up.weight.mul_(500)
        model.down.weight.mul_(500)
    return model


def standardised_mlp():
    """It divides by 0 once a row of `fc1` is empty."""
    return around(lambda x: F.relu(x / x.std(0)), bias=False)()


def mse_in_half(model, batch):
    return F.mse_loss(model(batch[0].half()).float(), batch[1])


def line_of(function, text):
    """`file:line`, as an incident gives it, of the first line of this function that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    offset = next(offset for offset, line in enumerate(lines) if text in line)
    return f"{Path(inspect.getsourcefile(function)).name}:{first + offset}"


def halt_of(job, folder, data, config=None, **options):
    with pytest.raises(guard.Halted) as raised:
        job.guarded(folder, data, config, **options)
    assert raised.value.incident.id == job.incidents[-1].id
    return raised.value.incident


def halt_at_once(job, folder, data, config=None):
    """The incident of a run that halts on its first step, with no bit changed."""
    before = job.bits()
    incident = halt_of(job, folder, data, config)
    assert (incident.step, job.actions) == (0, ["halt"])
    assert_same_bits(job.bits(), before)
    return incident


def first_of_skips(make_job, folder, data, places, **options):
    """The first incident of a run that ends with the bits of a plain one without these steps."""
    expected, job = make_job().plain(data, without=places, **options), make_job()
    assert_same_bits(job.guarded(folder, data, **options), expected)
    assert [(each.step, each.actions) for each in job.incidents] == [(place, ("skip",)) for place in places]
    return job.incidents[0]


def assert_untouched(make_job, folder, data, **options):
    expected, job = make_job().plain(data, **options), make_job()
    assert_same_bits(job.guarded(folder, data, **options), expected)
    assert job.incidents == []


def sparsity(weight):
    return float((weight == 0).float().mean())
