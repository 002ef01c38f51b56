"""The detectors on the series of small real training runs."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LambdaLR

from guard.detectors import GradientBaseline, Sample, SeriesMonitor
from guard.records import Kind


def train(seed, steps, lr=1e-2, batch=32, schedule=None, prune_every=None):
    """The alarms of a classifier's run, and the steps whose gradient would be vetoed."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    teacher, optimizer = torch.randn(8, 4), torch.optim.Adam(model.parameters(), lr)
    scheduler = schedule(optimizer) if schedule else LambdaLR(optimizer, lambda step: 1)
    monitor, gradients, alarms, vetoed, sparsity = SeriesMonitor(), GradientBaseline(), [], [], 0.0
    for step in range(steps):
        if prune_every and step and step % prune_every == 0:
            prune.l1_unstructured(model[2], "weight", 0.6)
            sparsity = 1 - model[2].weight_mask.mean().item()
        inputs = torch.randn(batch, 8)
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), (inputs @ teacher).argmax(1))
        loss.backward()
        norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
        vetoed += [step] * (norm > gradients.limit)
        gradients.observe(norm)
        sample = Sample(step, loss.item(), norm, scheduler.get_last_lr()[0], sparsity=sparsity)
        alarms += filter(None, [monitor.observe(sample)])
        optimizer.step()
        scheduler.step()
    return alarms, vetoed


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "recipe",
    [
        {"batch": 1},
        {"prune_every": 80},
        {"lr": 5e-2, "schedule": lambda optimizer: CosineAnnealingWarmRestarts(optimizer, 100)},
    ],
    ids=["single_samples", "staged_pruning", "warm_restarts"],
)
def test_healthy_runs_are_left_alone(recipe, seed):
    assert train(seed, 300, **recipe) == ([], [])


@pytest.mark.parametrize("seed", range(2))
def test_a_rate_that_is_far_too_high_is_caught_from_the_start(seed):
    alarms, _ = train(seed, 60, lr=3.0)
    assert (alarms[0].kind, alarms[0].onset) == (Kind.DIVERGENCE, 0)


@pytest.mark.parametrize("seed", range(2))
def test_a_jump_in_the_rate_is_blamed_on_the_steps_before_it(seed):
    alarms, _ = train(seed, 230, schedule=lambda opt: LambdaLR(opt, lambda step: 100 if step >= 150 else 1))
    assert alarms[0].kind is Kind.DIVERGENCE
    assert 130 <= alarms[0].onset <= 150
