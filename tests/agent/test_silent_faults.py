"""Mistakes in a step that break nothing get one warning, and their healthy look-alikes get none."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from tests.support.ranks import on_ranks
from tests.support.training import Job, adam, assert_same_bits, batches, layers, mlp, mse, stateful_mlp

OFTEN = {"audit_every": 12}


def warnings_of(make, folder, steps=14, body=None, data=None):
    """Of a guarded run, which has to end with the plain one's bits."""
    data, plain = data or batches(steps), make()
    expected, job = plain.plain(data, body=body and (lambda index: body(plain, index))), make()
    assert_same_bits(job.guarded(folder, data, OFTEN, body and (lambda index: body(job, index))), expected)
    warnings_of.messages = [each.message for each in job.incidents]
    return [(str(each.kind), each.where) for each in job.incidents]


def with_step(step, *args, **options):
    def make():
        job = Job(*args, **options)
        job.step = lambda batch: step(job, batch)
        return job

    return make


def never_clears(job, batch):
    (loss := mse(job.model, batch)).backward()
    job.optimizer.step()
    return loss


def clears_through_data(job, batch):
    loss = never_clears(job, batch)
    for parameter in job.model.parameters():
        parameter.grad.data.zero_()
    return loss


def discards_a_first_pass(job, batch):
    """As a discriminator does with what the generator's loss sent it."""
    mse(job.model, batch).backward()
    job.optimizer.zero_grad(set_to_none=False)
    mse(job.model, batch).backward()
    return never_clears(job, batch)


def assigns_gradients(job, batch):
    loss, parameters = mse(job.model, batch), list(job.model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = gradient
    job.optimizer.step()
    return loss


def test_gradients_that_are_never_cleared(tmp_path):
    assert warnings_of(with_step(never_clears, mlp), tmp_path) == [("uncleared_gradients", "fc2.bias")]


@pytest.mark.parametrize("step", [clears_through_data, discards_a_first_pass, assigns_gradients])
def test_other_ways_to_clear_them(tmp_path, step):
    assert warnings_of(with_step(step, mlp), tmp_path) == []


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
@pytest.mark.parametrize("unscales", [False, True])
def test_clipping_before_and_after_unscaling(tmp_path, fused, clip, unscales):
    def make():
        job = Job(mlp, lambda each: torch.optim.Adam(each, 1e-3, fused=fused), scale=128.0)

        def before_update():
            if unscales:
                job.scaler.unscale_(job.optimizer)
            clip(job.model.parameters(), 0.05)

        job.before_update = before_update
        return job

    assert warnings_of(make, tmp_path) == [("scaled_clipping", None)] * (not unscales)


def test_a_model_left_in_eval_mode_between_two_audits(tmp_path):
    job = Job()
    job.guarded(tmp_path, batches(42), body=lambda index: index == 29 and job.model.eval())
    assert [(each.kind, each.step, each.where) for each in job.incidents] == [("eval_mode", 39, "norm")]


def test_a_model_that_never_left_eval_mode(tmp_path):
    assert warnings_of(lambda: Job(lambda: stateful_mlp().eval()), tmp_path) == [("eval_mode", "norm")]


def with_frozen_norm():
    model = stateful_mlp()
    model.norm.eval()
    return model


def linear_probe():
    model = stateful_mlp().eval().requires_grad_(False)
    model.fc2.requires_grad_()
    return model


@pytest.mark.parametrize("model", [with_frozen_norm, linear_probe, lambda: mlp().eval()])
def test_eval_mode_that_is_meant_or_changes_nothing(tmp_path, model):
    assert warnings_of(lambda: Job(model), tmp_path) == []


def test_an_evaluation_at_the_end_of_each_step(tmp_path):
    def step(job, batch):
        job.model.train()
        loss = Job.step(job, batch)
        job.model.eval()
        return loss

    assert warnings_of(with_step(step), tmp_path) == []


class Experts(nn.Module):
    def __init__(self, chosen):
        super().__init__()
        self.gate, self.hidden, self.experts = nn.Linear(6, 4), nn.Linear(6, 6), nn.Linear(6, 4)
        self.chosen = chosen

    def forward(self, x):
        weights, places = self.gate(x).sigmoid().topk(self.chosen)
        outputs = self.experts(self.hidden(x)).gather(1, places)
        return (outputs * (weights / weights.sum(1, keepdim=True))).sum(1, keepdim=True)


@pytest.mark.parametrize("chosen", [1, 2])
def test_a_router_whose_weight_is_normalised_away(tmp_path, chosen):
    found = warnings_of(lambda: Job(lambda: Experts(chosen)), tmp_path)
    assert found == [("zero_gradient", "gate.weight")] * (chosen == 1)


def test_a_block_behind_layer_scale_and_a_bias_ahead_of_a_norm(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.gain = nn.Linear(6, 6), nn.Parameter(torch.full([6], 1e-8))
            self.rest = stateful_mlp()

        def forward(self, x):
            return self.rest(x + self.gain * self.block(x))

    assert warnings_of(lambda: Job(Scaled, lambda each: torch.optim.SGD(each, 1e-9)), tmp_path) == []


def test_gradients_that_are_all_zero_from_the_start(tmp_path):
    def rounded(model, batch):
        return F.mse_loss(model(batch[0]).round(), batch[1])

    assert warnings_of(lambda: Job(mlp, loss=rounded), tmp_path, 26) == [("zero_gradient", "fc1.weight")]
    assert "since the first step" in warnings_of.messages[0]


def test_a_run_that_waits_for_its_first_reward(tmp_path):
    assert warnings_of(lambda: Job(mlp, loss=lambda *both: 0 * mse(*both)), tmp_path) == []


def encoder():
    return layers(fc1=nn.Linear(6, 24), act=nn.ReLU(), fc2=nn.Linear(24, 8))


def views(model, batch):
    return [model(batch[0] + torch.randn_like(batch[0])) for _ in range(2)]


def by_cosine(model, batch):
    return 1 - F.cosine_similarity(*views(model, batch)).mean()


def by_distance(model, batch):
    first, second = views(model, batch)
    return (first - second).square().mean() + (first.mean() - 3).square()


def with_negatives(model, batch):
    first, second = map(F.normalize, views(model, batch))
    return F.cross_entropy(5 * first @ second.T, torch.arange(len(first)))


def by_normalising(model, batch):
    return F.mse_loss(*map(F.normalize, views(model, batch)))


def far_from_zero(model, batch):
    """Its predictions are nearly all mean, and rightly so."""
    return F.mse_loss(model(batch[0]) + 100, batch[1].expand(-1, 8) + 100)


@pytest.mark.parametrize("loss", [by_cosine, by_distance, by_normalising, with_negatives, far_from_zero])
def test_embeddings_that_collapse_and_outputs_that_do_not(tmp_path, loss):
    found = warnings_of(lambda: Job(encoder, lambda each: torch.optim.Adam(each, 0.04), loss), tmp_path, 90)
    assert found == [("collapsed_embeddings", None)] * (loss in (by_cosine, by_distance, by_normalising))


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.project, self.fused, self.gain = nn.Linear(6, 18), fused, 1.0

    def forward(self, x):
        query, key, value = self.project(x)[None, None].chunk(3, -1)
        if self.fused:
            return F.scaled_dot_product_attention(self.gain * query, key, value)[0, 0]
        return (F.softmax(self.gain * query @ key.mT, -1) @ value)[0, 0]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("grows", [True, False])
def test_attention_logits_that_keep_growing_and_ones_that_stay_high(tmp_path, fused, grows):
    def model():
        return layers(calm=Attention(fused), wild=Attention(fused), out=nn.Linear(6, 1))

    def loss(model, batch):
        hidden = batch[0] + model.calm(batch[0])
        return F.mse_loss(model.out(hidden + checkpoint(model.wild, hidden, use_reentrant=False)), batch[1])

    def set_gain(job, index):
        job.bare.wild.gain = 20 * 1.15**index if grows else 3000.0

    found = warnings_of(
        lambda: Job(model, lambda each: torch.optim.SGD(each, 1e-4), loss), tmp_path, 38, set_gain
    )
    assert [each for each in found if each[0] != "gradient_spike"] == [("attention_growth", "wild")] * grows


def test_a_softmax_over_bins_whose_logits_grow_is_no_attention(tmp_path):
    class Bins(nn.Module):
        gain = 1.0

        def __init__(self):
            super().__init__()
            self.scores = nn.Linear(6, 16)

        def forward(self, x):
            logits = self.scores(x).view(-1, 4, 4) * self.gain
            return logits.softmax(-1)[:, 0, :1] + self.scores(x)[:, :1]

    def set_gain(job, index):
        job.bare.gain = 20 * 1.15**index

    found = warnings_of(lambda: Job(Bins, lambda each: torch.optim.SGD(each, 1e-4)), tmp_path, 38, set_gain)
    assert [each for each in found if each[0] != "gradient_spike"] == []


def test_a_frozen_teacher_stays_on_its_fast_path_and_nothing_stays_patched(tmp_path):
    teacher = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval()
    held = [
        F.mse_loss,
        F.normalize,
        F.softmax,
        F.cosine_similarity,
        F.scaled_dot_product_attention,
        torch.softmax,
    ]
    before = F.normalize, torch.softmax, set(vars(torch.Tensor)), set(vars(nn.Sequential))

    def loss(model, batch):
        pickle.dumps([model, held])  # as a script that saves its whole model does
        with torch.no_grad():
            target = teacher(batch[0][None])[0, :, :1]
        return F.mse_loss(model(batch[0]), target)

    assert warnings_of(lambda: Job(mlp, loss=loss), tmp_path, 13) == []
    assert before == (F.normalize, torch.softmax, set(vars(torch.Tensor)), set(vars(nn.Sequential)))


@pytest.mark.parametrize("whole_loss", [False, True])
def test_a_compiled_model_is_not_compiled_again(tmp_path, whole_loss):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def compiled(thing):
        return torch.compile(thing, backend=backend, fullgraph=True)

    def model():
        return layers(attention=Attention(fused=False), out=nn.Linear(6, 1))

    job = Job(model, loss=compiled(mse)) if whole_loss else Job(model, wrap=compiled)
    job.guarded(tmp_path, batches(26), OFTEN)
    assert len(graphs) == 1 and job.incidents == []


class Opaque(torch.Tensor):
    """It refuses to be fingerprinted."""

    def contiguous(self):
        raise torch.OutOfMemoryError("no room for a copy")


@pytest.mark.slow
def test_ranks_that_share_their_batches_and_an_audit_that_fails_on_one(tmp_path, monkeypatch):
    monkeypatch.delenv("GUARD_BARRIER")

    def own_half(model, batch):
        return mse(model, [part.chunk(2)[torch.distributed.get_rank()] for part in batch])

    def split(model):
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        return parallelize_module(model, mesh, {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()})

    def train(rank):
        def kinds(name, job, data):
            job.guarded(tmp_path / name, data, OFTEN)
            return [str(each.kind) for each in job.incidents]

        common = batches(13)
        opaque = [(x.as_subclass(Opaque) if rank else x, y) for x, y in common]
        return {
            "replicated": kinds("replicated", Job(), common),
            "sharded": kinds("sharded", Job(mlp, wrap=fully_shard), common),
            "own": kinds("own", Job(), batches(13, rank)),
            "sliced": kinds("sliced", Job(loss=own_half), common),
            "tensor parallel": kinds("tensor", Job(mlp, adam, wrap=split), common),
            "opaque": kinds("opaque", Job(mlp), opaque),
        }

    first, second = on_ranks(2, train)
    assert first == second
    assert first == {
        "replicated": ["duplicate_data"],
        "sharded": ["duplicate_data"],
        "own": [],
        "sliced": [],
        "tensor parallel": [],
        "opaque": ["guard_failure"],
    }
