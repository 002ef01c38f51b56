"""A rise of the loss is a fault only if the weights from before it do better on the latest batches."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from guard_agents.restore.memory_tier import MemoryTier
from tests.support.ranks import on_ranks
from tests.support.training import (
    Augmented,
    FaultySGD,
    Job,
    assert_same_bits,
    batches,
    mlp,
    mse,
    stateful_mlp,
)

STEPS, RAMP = 130, 60
NO_SNAPSHOTS = {"snapshot.memory": 0}


class Ramped(Job):
    """The weight of the loss grows, on a count that a buffer keeps."""

    def __init__(self, model=stateful_mlp, **options):
        def counting():
            built = model()
            built.register_buffer("count", torch.zeros(()))
            return built

        super().__init__(counting, **options)
        self.loss = lambda model, batch: mse(model, batch) * self.weight()

    def weight(self):
        return 1 + max(0, self.bare.count.add_(1).item() - RAMP)


def assert_only_warned(job, says="weights are not to blame"):
    assert not job.actions and len(job.incidents) <= 2
    assert says in job.incidents[0].message and job.indices == list(range(len(job.indices)))


@pytest.mark.parametrize(
    ("config", "snapshots"),
    [({"checkpoint.every": 20}, 8), ({"checkpoint.every": 20}, 3), (NO_SNAPSHOTS, 0)],
    ids=["near", "thinned", "far"],
)
def test_the_experiment_leaves_no_trace_however_old_the_restore_point(
    tmp_path, monkeypatch, config, snapshots
):
    if snapshots:
        monkeypatch.setattr(MemoryTier, "most_kept", lambda *_: snapshots)

    def loader():
        return DataLoader(Augmented(), batch_size=8, shuffle=True)

    def draw(_):
        torch.rand(1)

    job, epochs = Ramped(), []
    bits = job.guarded(tmp_path, loader(), config, draw, steps=STEPS, on_epoch_end=epochs.append)
    assert_only_warned(job)
    assert epochs == list(range(STEPS // 12))
    assert_same_bits(bits, Ramped().plain(loader(), STEPS, body=draw))


def test_a_stream_loses_no_batch_and_gradients_that_add_up_are_kept(tmp_path):
    class Adding(Ramped):
        def step(self, batch):
            loss = self.loss(self.model, batch)
            loss.backward()
            if self.bare.count % 4 == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
            return loss

    job = Adding(mlp)
    bits = job.guarded(tmp_path, iter(batches(STEPS)))
    assert_only_warned(job)
    assert_same_bits(bits, Adding(mlp).plain(batches(STEPS)))


def test_the_earlier_weights_see_the_present_run_state(tmp_path):
    def raise_the_weight(index):
        job.run.state["weight"] = 1 + max(0, index - RAMP)

    job = Job(mlp, loss=lambda model, batch: mse(model, batch) * job.run.state.get("weight", 1))
    job.guarded(tmp_path, batches(STEPS), {**NO_SNAPSHOTS, "mode": "halt"}, raise_the_weight)
    assert_only_warned(job)


@pytest.mark.parametrize("has_target_network", [False, True])
def test_values_that_are_bootstrapped_may_grow(tmp_path, has_target_network):
    class Critic(Job):
        def __init__(self):
            super().__init__(mlp, lambda parameters: torch.optim.Adam(parameters, 4e-3))
            self.target = copy.deepcopy(self.model) if has_target_network else self.model
            self.extras = [self.target] if has_target_network else []
            self.loss = self.td_error

        def td_error(self, model, batch):
            goes_on = torch.rand(len(batch[0]), 1) > 0.05
            return (model(batch[0]) - 1 - goes_on * self.target(batch[0].roll(1, 0)).detach()).square().mean()

        def after_update(self):
            if self.scheduler.last_epoch % 10 == 0:
                self.target.load_state_dict(self.model.state_dict())

    job, data = Critic(), batches(220, size=128)
    bits = job.guarded(tmp_path, data)
    assert_only_warned(job, "not to blame" if has_target_network else "targets have probably moved")
    assert_same_bits(bits, Critic().plain(data))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, features):
        return features.view_as(features)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def reverse_by_hook(features):
    features = features.clone()
    features.register_hook(torch.neg)
    return features


@pytest.mark.parametrize("reverse", [Reverse.apply, reverse_by_hook], ids=["function", "hook"])
def test_a_loss_that_a_reversed_gradient_raises_is_left_alone(tmp_path, reverse):
    def adversarial_job():
        def loss(model, batch):
            features = model.fc1(batch[0]).tanh()
            is_on = job.scheduler.last_epoch >= RAMP
            return (model.fc2(reverse(features) if is_on else features) - batch[1]).square().mean()

        job = Job(mlp, loss=loss)
        return job

    job = adversarial_job()
    bits = job.guarded(tmp_path, batches(STEPS))
    assert not job.actions
    assert "reverses a gradient" in job.incidents[0].message
    assert_same_bits(bits, adversarial_job().plain(batches(STEPS)))


def test_a_true_fault_soon_after_an_accepted_rise_is_still_repaired(tmp_path):
    data = [
        (x, y + (index >= RAMP) * x[:, :1].sign() * x[:, 1:2]) for index, (x, y) in enumerate(batches(200))
    ]

    def overshoot():
        job.bare.bias.data += job.run.index >= 135 and not job.actions

    job = Job(lambda: nn.Linear(6, 1), lambda parameters: FaultySGD(parameters, 0.1, overshoot))
    job.guarded(tmp_path, data, {"lr_trial_steps": 0})
    accepted, repaired = job.incidents
    assert not accepted.actions and repaired.step < accepted.step + 100
    assert repaired.actions == ("rollback", "lower_lr") and "have got worse" in repaired.message


def test_an_experiment_that_cannot_run_leads_to_a_warning_and_nothing_else(tmp_path):
    class Opaque(Job):
        """Its loss passes through NumPy, so no recording shows it, and it counts its calls."""

        calls = 0

        def step(self, batch):
            self.calls += 1
            self.optimizer.zero_grad()
            guess = self.model(batch[0])
            error = (guess - batch[1]).detach().numpy() + 3 * (self.calls > RAMP) * batch[0][
                :, :1
            ].numpy() ** 3
            guess.backward(torch.from_numpy(error) / len(error))
            self.optimizer.step()
            return float((error**2).mean())

    job = Opaque(mlp)
    bits = job.guarded(tmp_path, batches(STEPS))
    assert "divergence" in [each.kind for each in job.incidents] and not job.actions and job.calls == STEPS
    assert_same_bits(bits, Opaque(mlp).plain(batches(STEPS)))


@pytest.mark.slow
def test_replicas_and_shards_are_judged_together(tmp_path):
    def train(rank):
        data, messages = batches(STEPS - 30, seed=rank), []
        for name, wrap in (("replicas", None), ("shards", fully_shard)):
            job = Ramped(mlp, wrap=wrap)
            bits = job.guarded(tmp_path / name, data, NO_SNAPSHOTS)
            assert_only_warned(job)
            assert_same_bits(bits, Ramped(mlp, wrap=wrap).plain(data))
            messages.append(job.incidents[0].message)
        return messages

    first, second = on_ranks(2, train)
    assert first == second


@pytest.mark.parametrize("snapshots", [8, 3])
def test_a_harmless_change_of_data_does_not_excuse_a_later_divergence(tmp_path, monkeypatch, snapshots):
    monkeypatch.setattr(MemoryTier, "most_kept", lambda *_: snapshots)

    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 160 else 100)

    data = [(x, y if step < 70 else -y) for step, (x, y) in enumerate(batches(260, size=64))]
    job = Job(mlp, schedule=schedule)
    job.guarded(tmp_path, data, {"lr_trial_steps": 20})
    assert "lower_lr" in job.actions
    went_back_to = min(later for earlier, later in pairwise(job.indices) if later <= earlier)
    assert went_back_to > 70


class Renaming(nn.Module):
    """As Fabric's wrapper does, it gives the state dict of the module inside as its own."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs):
        return self.inner(inputs)

    def state_dict(self, *args, **kwargs):
        return self.inner.state_dict(*args, **kwargs)

    def load_state_dict(self, *args, **kwargs):
        return self.inner.load_state_dict(*args, **kwargs)


def test_earlier_weights_are_found_under_the_names_that_a_wrapper_saves_them_by(tmp_path):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 80 else 100)

    job = Job(mlp, schedule=schedule, wrap=Renaming)
    job.guarded(tmp_path, batches(150, size=64), {"lr_trial_steps": 0})
    assert job.actions[:2] == ["rollback", "lower_lr"]
