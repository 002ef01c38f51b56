"""Models whose layers set their weights in the first forward pass, in the ways that libraries write that."""

import torch
from torch import nn

from tests.support.training import mlp


class ActNorm(nn.Module):
    """It gives its weights new data and replaces its flag, as normflows does."""

    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1, width))
        self.shift = nn.Parameter(torch.zeros(1, width))
        self.register_buffer("is_ready", torch.tensor(0.0))

    def initialise(self, rows):
        self.scale.data = 1 / rows.std(0, keepdim=True)
        self.shift.data = -rows.mean(0, keepdim=True)
        self.is_ready = torch.tensor(1.0)

    def forward(self, rows):
        if not self.is_ready:
            self.initialise(rows.detach())
        return (rows + self.shift) * self.scale


class ActNormWithAttribute(ActNorm):
    """It writes in place, and its flag is in no `state_dict`."""

    def __init__(self, width):
        super().__init__(width)
        del self.is_ready
        self.is_ready = False

    def initialise(self, rows):
        self.scale.data.copy_(1 / rows.std(0, keepdim=True))
        self.shift.data.copy_(-rows.mean(0, keepdim=True))
        self.is_ready = True


class ActNormThatLowersItsFlag(ActNormWithAttribute):
    """Its flag says that it is yet to be initialised, as FrEIA's does."""

    def __init__(self, width):
        super().__init__(width)
        self.is_new = True

    def forward(self, rows):
        if self.is_new:
            self.scale.data.copy_(1 / rows.detach().std(0, keepdim=True))
            self.is_new = False
        return (rows + self.shift) * self.scale


FIRST_LAYERS = {
    "rebinds": ActNorm,
    "attribute": ActNormWithAttribute,
    "lowers": ActNormThatLowersItsFlag,
    "lazy": nn.LazyLinear,
}


def flow(first_layer):
    body = mlp()
    make = FIRST_LAYERS[first_layer]
    return nn.Sequential(make(body.fc1.in_features), make(body.fc1.in_features), body)
