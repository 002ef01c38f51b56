"""Quantized weights and moments get every promise: the same bits, a skip, a rollback and a resume."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import guard
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.norms import is_finite, norms
from guard_agents.tensors.subclasses import CLASS, flatten, unflatten_all
from guard_agents.tensors.trees import cloned
from tests.support.quantized import JOBS, QuantizedJob, eager, network, quantized_job, raw  # noqa: F401
from tests.support.ranks import on_ranks
from tests.support.training import NAN, assert_same_bits, batches, layers, once

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("eager")]


def assert_every_promise(make, folder, rank=0):
    data = batches(16, rank)
    data[3][0][1, 2] = NAN
    plain = make().plain(data, without={3})

    job, first_time = make(), once()

    def spoil_a_weight(index):
        if index == 6 and first_time():
            job.bare.head.bias.detach().fill_(NAN)

    job.guarded(folder, data, body=spoil_a_weight, steps=10)
    assert job.actions[0] == "skip" and "rollback" in job.actions, job.incidents
    assert_same_bits(job.bits(), make().plain(data, steps=10, without={3}))
    resumed = make(seed=5)  # so that nothing is right unless it was restored
    assert_same_bits(resumed.guarded(folder, data), plain)
    assert resumed.indices[0] == 10


IN_CI = ("QLoRA", "8-bit moments", "frozen float8")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.extra] * (kind not in IN_CI)) for kind in JOBS]
)
def test_a_skip_a_rollback_and_a_resume_are_exact(kind, tmp_path, caplog):
    assert_every_promise(lambda **options: quantized_job(kind, **options), tmp_path)
    assert "leave out" not in caplog.text


class Sealed(torch.Tensor):
    """A wrapper that supports no operation but `detach`."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Sealed(**inner)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return (
            Sealed(args[0].codes, args[0].scale) if func is torch.ops.aten.detach.default else NotImplemented
        )


def sealed():
    return Sealed(torch.zeros(4, dtype=torch.int8), torch.ones(1))


class Average:
    def __init__(self):
        self.value = sealed()

    def state_dict(self):
        return {"values": [self.value]}

    def load_state_dict(self, state):
        (self.value,) = state["values"]


class SealedJob(QuantizedJob):
    """Has one as a buffer, in the optimizer, in a watched object and in `run.state`."""

    def __init__(self, seed=0):
        super().__init__(network, seed=seed)
        self.bare.register_buffer("count", sealed())
        self.extras, self.state = [Average()], {}

    def places(self):
        state = self.run.state if self.run else self.state
        slots = self.optimizer.state.get(self.bare.head.bias, {})
        own = [each.setdefault("own", sealed()) for each in (state, slots)]
        return [self.bare.count, self.extras[0].value, *own]

    def step(self, batch):
        for each in self.places()[:3]:  # before the step can fail
            each.codes += 1
            each.scale *= 1.5
        return super().step(batch)

    def after_update(self):
        self.places()[3].codes.fill_(int(self.optimizer.state[self.bare.head.bias]["step"]))

    def bits(self):
        return [*super().bits(), *map(raw, self.places())]


def test_any_wrapper_is_guarded_wherever_it_is_kept(tmp_path):
    assert_every_promise(SealedJob, tmp_path)


def replicated(rank, folder):
    torch.compiler.set_stance("force_eager")
    for kind in ("QLoRA", "8-bit moments"):
        assert_every_promise(functools.partial(quantized_job, kind), folder / kind, rank)


@pytest.mark.extra
def test_under_ddp(tmp_path):
    on_ranks(2, replicated, tmp_path)


def sharded_moments(rank, folder):
    torch.compiler.set_stance("force_eager")
    assert_every_promise(
        lambda **each: quantized_job("8-bit moments", wrap=fully_shard, **each), folder, rank
    )


@pytest.mark.extra
def test_sharded_8_bit_moments_resume_on_as_many_ranks_and_no_others(tmp_path):
    on_ranks(2, sharded_moments, tmp_path)
    with pytest.raises(guard.CheckpointError, match="as many workers as before"):
        quantized_job("8-bit moments").guarded(tmp_path, batches(20))


def test_a_resume_into_other_quantization_is_refused(tmp_path):
    quantized_job("frozen int8").guarded(tmp_path, batches(2))
    with pytest.raises(guard.CheckpointError, match=r"base\.weight` was saved as a .*Int8Tensor and is now"):
        quantized_job("frozen nf4").guarded(tmp_path, batches(4))


def test_a_checkpoint_cannot_name_a_class_that_is_no_tensor():
    flat = flatten(quantized_job("frozen int8").bare.base.weight) | {CLASS: "subprocess.Popen"}
    with pytest.raises(guard.CheckpointError, match="has not imported"):
        unflatten_all(flat, None)


@pytest.mark.parametrize("kind", ["8-bit moments", "4-bit moments", "float8 moments"])
def test_damage_inside_a_wrapper_shows(kind):
    job = quantized_job(kind)
    job.plain(batches(2))
    sound = job.optimizer.state[job.bare.base.weight]["exp_avg"]
    flipped, spoilt = cloned(sound), cloned(sound)
    flipped.codes.view(torch.uint8).view(-1)[77] ^= 1
    spoilt.scale[3] = NAN
    assert len(set(fingerprints([sound, cloned(sound), flipped, spoilt]))) == 3
    assert [is_finite(sound), is_finite(spoilt)] == [True, False]
    assert norms([sound, spoilt], sound.device).isfinite().tolist() == [True, False]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_nan_in_a_float8_buffer_is_found(dtype, tmp_path):
    values = torch.tensor([3.0, 4.0]).to(dtype)
    assert norms([values, torch.ones(4), values[:0]], values.device).tolist() == [5, 2, 0]
    assert math.isnan(norms([torch.tensor([1, NAN]).to(dtype)], values.device))

    def model():
        net = layers(fc=nn.Linear(6, 1))
        net.register_buffer("history", values.clone())
        return net

    job, first_time = QuantizedJob(model), once()

    def spoil():
        if job.run.index == 4 and first_time():
            job.bare.history.copy_(torch.tensor([1, NAN]))

    job.after_update = spoil
    job.guarded(tmp_path, batches(8))
    assert job.incidents[0].where == "history"
    assert job.bare.history.float().tolist() == [3, 4]
