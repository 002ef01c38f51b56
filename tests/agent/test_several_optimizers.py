"""Only optimizers that serve different losses make a run adversarial."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import guard
from tests.support.training import FaultySGD, batches, mlp, mse


def one_loss(loss, first, second, index):
    loss().backward()
    first.step()
    second.step()


def accumulated(loss, first, second, index):
    loss().backward()
    one_loss(loss, first, second, index)


def second_steps_seldom(loss, first, second, index):
    loss().backward()
    for optimizer in (first, second)[: 2 if index % 3 == 0 else 1]:
        optimizer.step()


def one_after_the_other(loss, first, second, index):
    loss().backward()
    (first if index < 20 else second).step()


def backward_between(loss, first, second, index):
    for optimizer in (first, second):
        loss().backward()
        optimizer.step()


def taking_turns(loss, first, second, index):
    loss().backward()
    (first if index % 5 else second).step()


def both_backward_first(loss, first, second, index):
    loss().backward(inputs=second.param_groups[0]["params"])
    one_loss(loss, first, second, index)


def each_its_own_backward(loss, first, second, index):
    for optimizer in (first, second):
        loss().backward(inputs=optimizer.param_groups[0]["params"])
    first.step()
    second.step()


def reentrant(loss, first, second, index):
    def inside(anchor):
        return anchor * loss()

    checkpoint(inside, torch.ones((), requires_grad=True), use_reentrant=True).backward()
    first.step()
    second.step()


SHARED = [one_loss, reentrant, accumulated, second_steps_seldom, one_after_the_other]


@pytest.mark.parametrize(
    "update", [*SHARED, backward_between, taking_turns, both_backward_first, each_its_own_backward]
)
def test_a_rise_is_repaired_only_where_the_loss_is_shared(tmp_path, update):
    torch.manual_seed(0)
    model = mlp()
    model.fc2.damage = torch.nn.Parameter(torch.zeros(()))

    def step(batch):
        model.zero_grad()
        update(lambda: mse(model, batch) + model.fc2.damage.abs(), *optimizers, run.index)
        return mse(model, batch) + model.fc2.damage.abs()

    def damage():
        model.fc2.damage.data += 1000 * (run.index >= 40 and not any(each.actions for each in run.incidents))

    optimizers = [FaultySGD(layer.parameters(), 0.02, damage) for layer in (model.fc1, model.fc2)]
    run = guard.watch(model, *optimizers, dir=tmp_path, config={"lr_trial_steps": 0})
    list(run.train(step, batches(50)))
    (rise,) = [each for each in run.incidents if each.kind == "divergence"]
    assert rise.actions == (("rollback", "lower_lr") if update in SHARED else ())
