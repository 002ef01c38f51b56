"""Healthy scripts of unusual shapes keep their bits, whether the guard follows them or steps aside."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.support.training import NAN, assert_same_bits, batches, mlp, mse, stateful_mlp
from tests.support.unedited import exec_script

pytestmark = pytest.mark.slow

DATA = batches(40)


def fit(model, optimizer, loss=mse, between=lambda step: None):
    for step, batch in enumerate(DATA):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
        between(step)
    return [each.detach() for group in optimizer.param_groups for each in group["params"]]


def lbfgs():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := mse(model, DATA[0])).backward()
        return loss

    return [optimizer.step(closure).detach() for _ in range(8)]


def a_line_search_that_overflows():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")
    losses = []

    def closure():
        optimizer.zero_grad()
        (loss := mse(model, DATA[0]) * (NAN if len(losses) == 1 else 1)).backward()
        losses.append(loss.item())
        return loss

    ends = [optimizer.step(closure).detach() for _ in range(8)]
    assert ends[-1] < ends[0]
    return ends


def points_that_multiply():
    """As in Gaussian splatting: no module, and tensors that are replaced inside the optimizer."""
    optimizer = torch.optim.Adam([nn.Parameter(torch.randn(4, 3))], 0.01)
    points = optimizer.param_groups[0]["params"]

    def densify(step):
        if step % 7 == 3:
            optimizer.state.pop(points[0])
            points[0] = nn.Parameter(points[0].detach().repeat(2, 1))

    return fit(None, optimizer, lambda *_: (points[0] - 1).square().mean(), densify)


def unfreezing():
    model = mlp()
    model.fc1.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.fc2.parameters())

    def unfreeze(step):
        if step == 15:
            optimizer.add_param_group({"params": model.fc1.requires_grad_().parameters()})

    return fit(model, optimizer, between=unfreeze)


def a_new_optimizer_for_each_stage():
    model = stateful_mlp()
    return [fit(model, kind(model.parameters(), 0.01)) for kind in (torch.optim.Adam, torch.optim.SGD)]


def an_inner_loop_on_copies():
    model = mlp()

    def adapt(step):
        learner = copy.deepcopy(model)
        inner = torch.optim.SGD(learner.parameters(), 0.01)
        mse(learner, DATA[step]).backward()
        inner.step()

    return fit(model, torch.optim.Adam(model.parameters()), between=adapt)


def an_attack_on_the_input():
    def loss(model, batch):
        noise = torch.zeros_like(batch[0], requires_grad=True)
        attacker = torch.optim.SGD([noise], 0.1, maximize=True)
        mse(model, (batch[0] + noise, batch[1])).backward(inputs=[noise])
        attacker.step()
        return mse(model, (batch[0] + noise.detach(), batch[1]))

    model = mlp()
    return fit(model, torch.optim.Adam(model.parameters()), loss)


def gradients_by_hand():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in DATA:
        gradients = torch.autograd.grad(mse(model, batch), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    return model.state_dict()


def updates_in_backward():
    model = mlp()
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], 0.01)
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
    for batch in DATA:
        mse(model, batch).backward()
    return model.state_dict()


def sparse_embeddings():
    model = nn.Embedding(50, 1, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    return fit(model, optimizer, lambda model, batch: mse(model, (torch.randint(50, (24,)), batch[1])))


def scripted_and_checkpointed():
    model = torch.jit.script(mlp())
    scripted_loss = torch.jit.script(nn.BCELoss())

    def loss(model, batch):
        guess = checkpoint(model, batch[0].clone().requires_grad_(), use_reentrant=True)
        return scripted_loss(guess.sigmoid(), (batch[1] > 0).float())

    return fit(model, torch.optim.Adam(model.parameters()), loss)


def a_compiled_optimizer():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01))
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    return fit(model, optimizer)


def zero_redundancy():
    model = DistributedDataParallel(mlp())
    return fit(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


def a_probe_that_one_rank_trains():
    def fit_probe(step):
        if step == 20 and dist.get_rank() == 0:
            fit(probe := nn.Linear(6, 1), torch.optim.SGD(probe.parameters(), 0.01))

    model = DistributedDataParallel(mlp())
    return fit(model, torch.optim.Adam(model.parameters()), between=fit_probe)


FOLLOWED = [lbfgs, points_that_multiply, unfreezing, a_new_optimizer_for_each_stage, an_attack_on_the_input]
FOLLOWED += [
    a_line_search_that_overflows,
    gradients_by_hand,
    sparse_embeddings,
    scripted_and_checkpointed,
    a_compiled_optimizer,
    updates_in_backward,
]
ON_TWO_RANKS = [zero_redundancy, a_probe_that_one_rank_trains]


@pytest.mark.parametrize("script", [*FOLLOWED, an_inner_loop_on_copies, *ON_TWO_RANKS])
def test_the_same_bits_and_no_action(tmp_path, script):
    ended = exec_script(script, tmp_path, ranks=1 + (script in ON_TWO_RANKS), plain=True)
    assert_same_bits(ended.result, ended.plain)
    assert ended.actions == [], ended.stderr
    assert script not in FOLLOWED or "unguarded" not in ended.stderr, ended.stderr


@pytest.mark.parametrize("mode", ["repair", "observe"])
def test_clipping_raises_for_a_bad_gradient_only_where_no_veto_follows(tmp_path, mode):
    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step, batch in enumerate(DATA[:8]):
            optimizer.zero_grad()
            (mse(model, batch) * (NAN if step in (3, 5) else 1)).backward()
            positional, named = ((2.0, True), {}) if step == 3 else ((), {"error_if_nonfinite": True})
            try:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0, *positional, **named)
            except RuntimeError:
                return step
            optimizer.step()
        return None

    ended = exec_script(script, tmp_path, config={"mode": mode})
    assert (ended.result, ended.actions) == ((None, ["skip", "skip"]) if mode == "repair" else (3, []))
