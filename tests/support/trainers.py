"""A small regression task for both trainers, with faults that can be switched on."""

import random

import numpy as np
import torch
from torch import nn

SAMPLES = 88
BATCH = 4
TOO_STEEP_AT = 115


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def network(linear=False):
    seed_all()
    if linear:
        return nn.Sequential(nn.Linear(8, 1))
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))


class Samples(torch.utils.data.Dataset):
    """With `jitter`, fetching draws from the global generator, as augmentations and masking collators do."""

    def __init__(self, poisoned=(), jitter=0.0, size=SAMPLES):
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(size, 8, generator=generator)
        self.y = self.x[:, :1] - self.x[:, 1:2] + 0.1 * torch.randn(size, 1, generator=generator)
        self.x[list(poisoned), 0] = torch.nan
        self.jitter = jitter

    def __len__(self):
        return len(self.x)

    def __getitem__(self, place):
        noise = self.jitter * torch.randn(8) if self.jitter else 0
        return {"x": self.x[place] + noise, "labels": self.y[place]}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[place] for place in range(len(self.samples)))


def too_steep(step, peak=50.0):
    """A schedule that passes the highest stable rate of plain SGD on the linear network."""
    return 1.0 if step < TOO_STEEP_AT else peak


class Crash(Exception):
    pass


def bits(model):
    state = {key: value.numpy().tobytes() for key, value in model.state_dict().items()}
    return {**state, "rng": torch.get_rng_state().numpy().tobytes()}


def is_finite(model):
    return all(value.isfinite().all() for value in model.state_dict().values())


def remedies(run):
    return [(incident.step, *incident.actions) for incident in run.incidents if incident.actions]
