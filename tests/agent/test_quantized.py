"""Quantized weights and moments get every promise: the same bits, a skip, a rollback and a resume."""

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
from tests.support.quantized import JOBS, QuantizedJob, eager, quantized_job  # noqa: F401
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


@pytest.mark.parametrize("kind", JOBS)
def test_a_skip_a_rollback_and_a_resume_are_exact(kind, tmp_path, caplog):
    assert_every_promise(lambda **options: quantized_job(kind, **options), tmp_path)
    assert "leave out" not in caplog.text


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
