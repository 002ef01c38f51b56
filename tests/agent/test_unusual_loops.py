"""The first three promises, for loops whose state or data has an unusual shape."""

import collections
import contextlib
import dataclasses

import pytest
import torch
from torch import nn
from torch.fx.immutable_collections import immutable_dict
from torch.optim import lr_scheduler

import guard
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp, mse

EPOCHS, LENGTH, BAD, KILLED_AT = 3, 12, 7, 18


class Loop(Job):
    def __init__(self):
        super().__init__()
        self.state = {}

    def batch(self, inputs, targets):
        return inputs, targets

    def end_epoch(self, epoch):
        pass


class RecurrentState(Loop):
    def __init__(self):
        super().__init__()
        self.loss = self.carried_loss

    def carried_loss(self, model, batch):
        self.state["carry"] = 0.5 * self.state.get("carry", 0) + batch[0]
        return mse(model, (self.state["carry"], batch[1]))


class MemoryInABuffer(Loop):
    def __init__(self):
        super().__init__()
        self.bare.register_buffer("memory", None, persistent=False)
        self.bare.register_buffer("graph", torch.eye(24).to_sparse())
        self.loss = self.loss_with_memory

    def loss_with_memory(self, model, batch):
        before, model.memory = model.memory, model.graph @ batch[0]
        return mse(model, (batch[0] + (0 if before is None else 0.1 * before), batch[1]))


class Calibrated(nn.Module):
    """Like a quantizer, it counts its passes, and saves its statistics as its scale until it has enough."""

    PASSES = 27

    def __init__(self):
        super().__init__()
        self.passes = 0
        self.gain = 1.0
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("mean", torch.ones(()))

    def forward(self, rows):
        self.passes += 1
        if self.passes > self.PASSES:
            return rows * self.gain * self.scale
        self.mean += (rows.detach().abs().mean() - self.mean) / self.passes
        return rows * self.gain / self.mean.clone() + 0 * self.scale

    def state_dict(self, *args, prefix="", **options):
        state = super().state_dict(*args, prefix=prefix, **options)
        del state[f"{prefix}mean"]
        if not self.passes:
            del state[f"{prefix}scale"]
        elif self.passes <= self.PASSES:
            state[f"{prefix}scale"] = 1 / self.mean
        return state

    def _load_from_state_dict(self, state, prefix, *others):
        super()._load_from_state_dict({**state, f"{prefix}mean": self.mean}, prefix, *others)
        self.passes = self.PASSES + 1


class Annealed(nn.Module):
    """It has no tensor at all."""

    def __init__(self):
        super().__init__()
        self.temperature = 2.0

    def forward(self, rows):
        self.temperature *= 0.98
        return rows / self.temperature


def counting_model():
    return nn.Sequential(Calibrated(), Annealed(), mlp())


class CountersInAttributes(Loop):
    def __init__(self):
        Job.__init__(self, counting_model, lambda weights: torch.optim.AdamW(weights, 1e-2))
        self.state = {}


class RebuiltOnLoad(nn.Module):
    """It makes its part anew whenever it is loaded, as Brevitas's quantizers do."""

    def __init__(self):
        super().__init__()
        self.part = Calibrated()

    def forward(self, rows):
        return self.part(rows)

    def _load_from_state_dict(self, *args):
        self.part = Calibrated()


class PartsThatALoadReplaces(Loop):
    def __init__(self):
        Job.__init__(self, lambda: nn.Sequential(RebuiltOnLoad(), mlp()))
        self.state = {}


class GradualUnfreezing(Loop):
    def __init__(self):
        super().__init__()
        self.bare.fc1.requires_grad_(False)
        self.optimizer = torch.optim.AdamW([*self.bare.norm.parameters(), *self.bare.fc2.parameters()], 1e-2)
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 10, 0.9)

    def end_epoch(self, epoch):
        if epoch == 0:
            self.bare.norm.eval()
            self.optimizer.add_param_group({"params": self.bare.fc1.requires_grad_().parameters()})


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 5 for rate in self.base_lrs]

    def step(self):
        self.then.step() if self.last_epoch >= 4 else super().step()


class NestedScheduler(Loop):
    def __init__(self):
        super().__init__()
        self.scheduler = WarmUp(self.optimizer, lr_scheduler.CosineAnnealingLR(self.optimizer, 40))

    def bits(self):
        return [self.bare.state_dict(), self.optimizer.state_dict(), self.scheduler.then.state_dict()]


class Wrapper(torch.optim.Optimizer):
    """As Lookahead is often written, without `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        self.step, self.zero_grad = lambda: inner.step(), inner.zero_grad


class WrappedOptimizer(Loop):
    def __init__(self):
        super().__init__()
        self.optimizer = Wrapper(self.optimizer)

    def bits(self):
        return [self.bare.state_dict(), self.optimizer.inner.state_dict()]


class InputsNeedGradients(Loop):
    def __init__(self):
        super().__init__()
        self.loss = self.penalised_loss

    def batch(self, inputs, targets):
        return inputs.requires_grad_(), targets

    def penalised_loss(self, model, batch):
        loss = mse(model, batch)
        return loss + torch.autograd.grad(loss, batch[0], create_graph=True)[0].square().sum()


class Counted(collections.namedtuple("Counted", "inputs targets count")):
    def __new__(cls, inputs, targets):
        return super().__new__(cls, inputs, targets, len(inputs))


class StubbornBatches(Loop):
    def batch(self, inputs, targets):
        return immutable_dict({0: inputs, 1: targets, 2: Counted(inputs, targets)})


class WritesToTheOptimizersState(Loop):
    def after_update(self):
        self.optimizer.state[self.bare.fc2.bias]["exp_avg"].mul_(0.5)


class Killed(BaseException):
    pass


def data_of(loop, bad):
    data = batches(LENGTH)
    if bad:
        data[BAD][0][0, 0] = NAN
    return [loop.batch(*batch) for batch in data]


def plain(loop, bad):
    for epoch in range(EPOCHS):
        for place, batch in enumerate(data_of(loop, bad)):
            if not (bad and place == BAD):
                loop.step(batch)
        loop.end_epoch(epoch)
    return loop.bits()


def guarded(loop, folder, bad, config, killed_at=None):
    def step(batch):
        if run.index == killed_at:
            raise Killed
        return loop.step(batch)

    run = loop.watch(folder, config)
    loop.state = run.state
    with contextlib.suppress(Killed):
        list(run.train(step, data_of(loop, bad), epochs=EPOCHS, on_epoch_end=loop.end_epoch))
    return loop.bits()


class TooLargeToCopy:
    """With it, a step cannot simply be undone, and is replayed from a restore point."""

    def state_dict(self):
        return {"table": torch.zeros(100_000)}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("kind", Loop.__subclasses__())
@pytest.mark.parametrize("how", ["undone", "replayed"])
def test_a_skip_leaves_no_trace(tmp_path, kind, how):
    expected, loop = plain(kind(), bad=True), kind()
    loop.extras = [TooLargeToCopy()] if how == "replayed" else []
    guarded(loop, tmp_path, bad=True, config={"checkpoint.every": 5, "snapshot.memory": 0})
    loop.extras = []
    assert_same_bits(loop.bits(), expected)
    assert [incident.actions for incident in loop.incidents] == [("skip",)] * EPOCHS


@pytest.mark.parametrize("kind", Loop.__subclasses__())
def test_a_resume_is_exact(tmp_path, kind):
    guarded(kind(), tmp_path, bad=False, config={"checkpoint.every": 5}, killed_at=KILLED_AT)
    loop = kind()
    assert_same_bits(guarded(loop, tmp_path, bad=False, config=None), plain(kind(), bad=False))
    assert loop.incidents == []


@pytest.mark.parametrize("how", ["undone", "replayed"])
def test_a_skip_leaves_a_number_that_the_body_has_set(tmp_path, how):
    def set_gain(index):
        if index == 3:
            job.bare[0].gain = 0.5

    data = batches(12)
    data[BAD][0][0, 0] = NAN
    job = Job(counting_model)
    job.extras = [TooLargeToCopy()] if how == "replayed" else []
    job.guarded(tmp_path, data, body=set_gain)
    assert job.actions == ["skip"]
    assert (job.bare[0].gain, job.bare[0].passes) == (0.5, 11)


def test_a_layer_that_sets_its_weight_in_a_skipped_step_does_so_once(tmp_path):
    class SetsItsScale(nn.Module):
        def __init__(self):
            super().__init__()
            self.passes = 0
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, rows):
            if self.passes == 30:
                self.scale.detach().mul_(2)
            self.passes += 1
            return rows * self.scale

    def job():
        return Job(lambda: nn.Sequential(SetsItsScale(), mlp()))

    data = batches(36)
    data[30][0][0, 0] = NAN
    expected = job().plain(data, without=[30])
    assert_same_bits(job().guarded(tmp_path, data), expected)


def test_a_resume_restores_no_length_without_its_cache(tmp_path):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 0
            self.cache = None

        def forward(self, rows):
            if len(rows) > self.length:
                self.length = len(rows)
                self.cache = collections.UserList([torch.ones(len(rows), 1)])
            return rows * self.cache[0]

    for steps in (4, 8):
        job = Job(lambda: nn.Sequential(Cached(), mlp()))
        job.guarded(tmp_path, batches(8), steps=steps)
    assert job.indices == [4, 5, 6, 7] and job.incidents == []


def test_a_scale_that_is_still_being_calibrated_may_get_no_gradient(tmp_path):
    job = Job(counting_model)
    job.guarded(tmp_path, batches(40))
    assert job.incidents == []


def test_a_mended_script_keeps_what_the_run_never_changed(tmp_path):
    def job(length):
        made = Job(mlp)
        made.bare.register_buffer("angles", torch.arange(length), persistent=False)
        return made

    job(8).guarded(tmp_path, batches(5))
    mended = job(16)
    mended.bare.fc1.requires_grad_(False)
    assert mended.watch(tmp_path).index == 5
    assert len(mended.bare.angles) == 16 and not mended.bare.fc1.weight.requires_grad


def test_a_new_group_with_too_high_a_rate_is_cured(tmp_path):
    job = Job(mlp, lambda parameters: torch.optim.SGD(list(parameters)[2:], lr=0.02))
    job.bare.fc1.requires_grad_(False)

    def unfreeze(epoch):
        if epoch == 0:
            job.optimizer.add_param_group({"params": job.bare.fc1.requires_grad_().parameters(), "lr": 30})

    job.guarded(tmp_path, batches(100), epochs=3, on_epoch_end=unfreeze)
    assert "lower_lr" in job.actions and job.final_loss() < 0.1


def test_a_critics_last_bias_may_get_no_gradient(tmp_path):
    job = Job(
        lambda: nn.Linear(6, 1),
        lambda parameters: torch.optim.SGD(parameters, lr=1e-3),
        lambda model, batch: model(batch[0][:16]).mean() - model(batch[0][8:]).mean(),
    )
    job.guarded(tmp_path, batches(40))
    assert job.incidents == []


def test_a_retry_gets_a_dataclass_as_it_was_before_the_step_edited_it(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Sample:
        inputs: torch.Tensor
        targets: torch.Tensor

    def halving(model, sample):
        is_glitch = job.run is not None and job.run.index == 3 and not glitched
        glitched.extend([True] * is_glitch)
        return mse(model, (sample.inputs.mul_(0.5), sample.targets)) * (NAN if is_glitch else 1)

    glitched, job = [], Job(loss=halving)
    expected, job = job.plain([Sample(*each) for each in batches(6)]), Job(loss=halving)
    assert_same_bits(job.guarded(tmp_path, [Sample(*each) for each in batches(6)]), expected)
    assert job.actions == ["retry"]


def test_a_wrapper_whose_state_dict_raises_is_refused_in_plain_words(tmp_path):
    class Unsavable(Wrapper):
        def state_dict(self):
            return super().state_dict()  # which needs `Optimizer.__init__`

    model = torch.nn.Linear(2, 1)
    with pytest.raises(
        guard.UsageError, match=r"Unsavable.*state_dict\(\) raises AttributeError.*guard exec"
    ):
        guard.watch(model, Unsavable(torch.optim.Adam(model.parameters())), dir=tmp_path)
