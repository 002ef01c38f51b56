"""Vetoes and remedies reach optimizers of every shape, and those that do not are withdrawn."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Optimizer

import guard
from guard.coordinator.history import load_history
from guard.records import Action, Settings
from guard_agents.model.optimizer_adapters import KNOWN_TORCH_OPTIMIZERS, adapter_for
from guard_agents.model.watched import Watched
from guard_agents.remedies.effects import Effects
from guard_agents.trackers.searches import is_in_a_search
from tests.support.ranks import on_ranks
from tests.support.training import NAN, assert_same_bits, batches, mlp, mse, seed_everything


class NeedsEveryGradient(Optimizer):
    """It decays its weights and counts its calls, whatever the gradients are."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
        self.calls = 0

    def step(self, closure=None):
        loss = closure and closure()
        self.calls += 1
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data.mul_(0.999).sub_(weight.grad, alpha=self.rate(group))
        return loss

    def rate(self, group):
        return group["lr"]


class KeepsItsRateElsewhere(NeedsEveryGradient):
    def rate(self, group):
        return self.defaults["lr"]


class TakesSigns(Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(weight.grad.sign(), alpha=self.param_groups[0]["lr"])


class Container(Optimizer):
    """Its own groups are for show."""

    def __init__(self, weights, lr):
        weights = list(weights)
        super().__init__(weights, {"lr": 123.0})
        self.inner = {"first": SGD(weights[:1], lr), "rest": SGD(weights[1:], lr)}
        self.rate = lr

    def step(self, closure=None):
        loss = self.inner["first"].step(closure)
        self.inner["rest"].step()
        return loss


class SetsTheInnerRate(Container):
    def step(self):
        for each in self.inner.values():
            each.param_groups[0]["lr"] = self.rate
        super().step()


class SharesItsGroups(Optimizer):
    def __init__(self, weights, lr):
        self.inner = SGD(weights, lr)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


class PerturbsFirst(SGD):
    """As sharpness-aware minimisation does, it evaluates its closure on other weights."""

    def step(self, closure):
        weight = self.param_groups[0]["params"][0]
        before = weight.detach().clone()
        weight.data.add_(0.01)
        loss = closure()
        weight.data.copy_(before)
        super().step()
        return loss


def train(make, data, folder=None, *, closure=False, net=mlp, wrap=lambda step: step, config=None):
    """Without a folder, the loop is plain."""
    seed_everything(0)
    model = net()
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
    update = wrap(optimizer.step)

    def evaluate(batch):
        model.zero_grad()
        loss = mse(model, batch)
        loss.backward()
        return loss

    def step(batch):
        if closure:
            loss = update(lambda: evaluate(batch))
        else:
            loss = evaluate(batch)
            update()
        scheduler.step()
        return loss

    if folder is None:
        for batch in data:
            step(batch)
        return model.state_dict(), optimizer, []
    run = guard.watch(model, optimizer, scheduler, name="job", dir=folder, config=config)
    try:
        for _ in run.train(step, data):
            pass
    except guard.Halted:
        pass
    return model.state_dict(), optimizer, list(run.incidents)


def actions_of(incidents):
    return [action for incident in incidents for action in incident.actions]


def with_a_bad_batch(data, place):
    return [*data[:place], (data[place][0] * NAN, data[place][1]), *data[place:]]


def linear():
    return nn.Linear(6, 1)


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("place", [0, 4])
@pytest.mark.parametrize(
    ("kind", "closure"),
    [(NeedsEveryGradient, False), (NeedsEveryGradient, True), (Container, True), (PerturbsFirst, True)],
)
def test_a_veto_leaves_no_trace(tmp_path, kind, closure, place):
    def make(weights):
        return kind(weights, 0.02)

    expected, plain, _ = train(make, batches(8), closure=closure)
    weights, guarded, incidents = train(make, with_a_bad_batch(batches(8), place), tmp_path, closure=closure)
    assert_same_bits(weights, expected)
    assert actions_of(incidents) == ["skip"]
    assert getattr(guarded, "calls", None) == getattr(plain, "calls", None)


@pytest.mark.slow
def test_a_compiled_step_is_vetoed_and_stays_compiled(tmp_path):
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(True) or graph(*inputs)

    def make(weights):
        return torch.optim.Adam(weights, 0.01)

    def wrap(step):
        return torch.compile(step, backend=backend)

    expected = train(make, batches(8), wrap=wrap)[0]
    plain_runs = len(runs)
    weights, _, incidents = train(make, with_a_bad_batch(batches(8), 4), tmp_path, wrap=wrap)
    assert_same_bits(weights, expected)
    assert actions_of(incidents) == ["skip"] and len(runs) >= 2 * plain_runs > 0


@pytest.mark.slow
def test_a_step_with_collectives_is_left_out_on_all_ranks(tmp_path):
    def make(weights):
        return ZeroRedundancyOptimizer(list(weights), torch.optim.Adam, lr=0.01)

    def net():
        return DistributedDataParallel(mlp())

    def on_rank(rank):
        data = batches(8, rank)
        spoilt = with_a_bad_batch(data, 3) if dist.get_rank() else [*data[:3], data[3], *data[3:]]
        weights, _, incidents = train(make, spoilt, tmp_path, net=net)
        return weights, train(make, data, net=net)[0], actions_of(incidents)

    for weights, expected, actions in on_ranks(2, on_rank):
        assert_same_bits(weights, expected)
        assert actions == ["skip"]


@pytest.mark.parametrize("kind", [Container, SetsTheInnerRate, SharesItsGroups, NeedsEveryGradient])
def test_a_cut_is_applied_exactly_once(tmp_path, kind):
    expected = train(lambda weights: kind(weights, 0.6), batches(60), net=linear)[0]
    weights, _, incidents = train(
        lambda weights: kind(weights, 1.2), batches(60), tmp_path, net=linear, config={"lr_trial_steps": 0}
    )
    assert actions_of(incidents) == ["rollback", "lower_lr"]
    assert_same_bits(weights, expected)


def test_a_cut_with_no_effect_is_withdrawn_and_not_tried_again(tmp_path):
    def make(weights):
        return KeepsItsRateElsewhere(weights, 1.2)

    incidents = train(make, batches(60), tmp_path, net=linear, config={"lr_trial_steps": 0})[2]
    assert [each.kind for each in incidents].count("no_effect") == 1
    assert actions_of(incidents)[-1] == "halt"
    for record in (incidents, load_history(tmp_path, "job").incidents):
        assert "rollback" in actions_of(record) and "lower_lr" not in actions_of(record)
    again = train(make, batches(60), tmp_path, net=linear, config={"lr_trial_steps": 0})[2]
    assert [each.kind for each in again].count("no_effect") == 1 and "lower_lr" not in actions_of(again)


MEASURED = [(kind, []) for kind in KNOWN_TORCH_OPTIMIZERS - {torch.optim.LBFGS, torch.optim.SparseAdam}]
MEASURED += [(KeepsItsRateElsewhere, [Action.LOWER_LR]), (TakesSigns, [Action.CLIP_GRADIENTS])]
MEASURED += [(torch.optim.Rprop, [Action.LOWER_LR]), (Container, [])]


@pytest.mark.parametrize(("kind", "ignored"), sorted(MEASURED, key=lambda pair: pair[0].__name__))
def test_an_effect_is_measured_without_a_trace(kind, ignored):
    def state():
        parts = [part.state_dict() for part in adapter_for(optimizer).parts()]
        return [
            model.state_dict(),
            [each.grad for each in model.parameters()],
            parts,
            vars(optimizer).get("calls"),
        ]

    model = mlp()
    optimizer = kind(model.parameters(), 0.01)
    mse(model, batches(1)[0]).backward()
    optimizer.step()
    before = copy.deepcopy(state())
    optimizer.register_step_post_hook(lambda *_: pytest.fail("the script's hook has run"))
    effects = Effects(Watched([model, optimizer]))
    effects.measure(
        adapter_for(optimizer), adapter_for(optimizer).parts(), Settings(lr_factor=0.5, clip_norm=1.0), None
    )
    assert effects.ignored() == ignored
    assert_same_bits(state(), before)


def test_a_reset_reaches_the_optimizers_inside():
    model = mlp()
    optimizer = Container(model.parameters(), 0.01)
    optimizer.inner["rest"].param_groups[0]["momentum"] = 0.9
    mse(model, batches(1)[0]).backward()
    optimizer.step()
    adapter = adapter_for(optimizer)
    assert adapter.has_state()
    adapter.reset_state(model.parameters())
    assert not optimizer.inner["rest"].state


@pytest.mark.parametrize("variable", ["WANDB_SWEEP_ID", "TUNE_ORIG_WORKING_DIR"])
def test_a_trial_of_a_search_keeps_its_settings_and_fails_as_it_would(tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "x")
    for rate, bad_batches in ((0.02, 1), (1.2, 0), (300.0, 0)):
        make = partial(SGD, lr=rate)
        expected = train(make, batches(40), net=linear)[0]
        data = with_a_bad_batch(batches(40), 5) if bad_batches else batches(40)
        weights, _, incidents = train(make, data, tmp_path / str(rate), net=linear)
        assert incidents and set(actions_of(incidents)) <= {"skip"}
        if expected["weight"].isfinite().all():
            assert_same_bits(weights, expected)
        else:
            assert not weights["weight"].abs().max() < 1e6


def test_a_grid_search_is_a_search_and_a_cross_validation_is_none():
    from sklearn.dummy import DummyRegressor
    from sklearn.model_selection import GridSearchCV, cross_val_score

    answers = []

    class Asking(DummyRegressor):
        def fit(self, x, y):
            answers.append(is_in_a_search())
            return super().fit(x, y)

    x, y = [[0.0]] * 4, [0.0, 1.0, 2.0, 3.0]
    GridSearchCV(Asking(), {"strategy": ["mean"]}, cv=2, refit=False).fit(x, y)
    cross_val_score(Asking(), x, y, cv=2)
    assert answers == [True, True, False, False]
