"""DDP and FSDP2 on NCCL, under `guard.watch` and in a script with no edits."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests import imitation
from tests.support.device_job import DeviceJob, on_gpus, on_one_and_two_gpus
from tests.support.training import NAN, assert_same_bits, batches, layers, once
from tests.support.unedited import exec_script

pytestmark = pytest.mark.gpu


def sharded(model):
    in_bf16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(model.fc1, mp_policy=in_bf16)
    return fully_shard(model, mp_policy=in_bf16)


def with_dropout():
    return layers(fc1=nn.Linear(6, 24), act=nn.ReLU(), drop=nn.Dropout(0.1), fc2=nn.Linear(24, 1))


LAYOUTS = {
    "ddp": partial(DeviceJob, "cuda", wrap=DistributedDataParallel, half=torch.float16, scale=64.0),
    "fsdp2": partial(DeviceJob, "cuda", wrap=sharded, model=with_dropout),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
fused_or_not = pytest.mark.parametrize("fused", [True, pytest.param(False, marks=pytest.mark.extra)])


def own_batches(count, bad=None):
    """Only the last rank's batch is bad."""
    data = batches(count, seed=dist.get_rank())
    if bad is not None and dist.get_rank() == dist.get_world_size() - 1:
        data[bad][0][0, 0] = NAN
    return data


def assert_nothing_more_is_taken():
    if imitation.IS_ACTIVE:
        assert imitation.contexts() == [dist.get_rank()] and imitation.counts().communicators <= 1


@fused_or_not
@each_layout
@on_one_and_two_gpus
def test_a_skip_a_restore_and_a_resume_leave_the_plain_bits(tmp_path, ranks, layout, fused):
    make = partial(LAYOUTS[layout], fused=fused)

    def train(rank):
        data, job, is_first = own_batches(14, bad=3), make(), once()
        job.after_update = lambda: job.run.index == 6 and is_first() and job.bare.fc2.weight.data.mul_(NAN)
        job.guarded(tmp_path, data, steps=9)
        resumed = make()
        assert_same_bits(resumed.guarded(tmp_path, data), make().plain(data, without={3}))
        assert_nothing_more_is_taken()
        return resumed.indices[0], resumed.actions

    assert on_gpus(ranks, train) == [(9, ["skip", "retry"])] * ranks


@fused_or_not
@each_layout
@on_one_and_two_gpus
def test_a_script_with_no_edits_keeps_its_bits_and_is_spared_a_nan(tmp_path, ranks, layout, fused):
    def healthy():
        job = LAYOUTS[layout](fused=fused)
        return job, job.plain(own_batches(10))

    def script():
        job, bits = healthy()
        weights, *_ = job.plain(own_batches(6, bad=2))
        assert_nothing_more_is_taken()
        return bits, all(each.isfinite().all() for each in weights.values())

    ended = exec_script(script, tmp_path, ranks=ranks, plain=lambda: healthy()[1], backend="nccl")
    bits, is_finite = ended.result
    assert_same_bits(bits, ended.plain)
    assert is_finite and [(each.step, each.actions) for each in ended.incidents] == [(12, ("skip",))]
