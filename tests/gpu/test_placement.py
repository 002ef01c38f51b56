"""Models that are not simply on the current GPU."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests import imitation
from tests.support.device_job import DeviceJob, on_gpus, require_gpus
from tests.support.ranks import on_ranks
from tests.support.training import NAN, assert_same_bits, batches, layers

pytestmark = pytest.mark.gpu


def with_dropout():
    return layers(fc1=nn.Linear(6, 24), drop=nn.Dropout(0.2), fc2=nn.Linear(24, 1))


def assert_skip_and_resume_are_exact(make, folder, data):
    """The batch at 3 is bad on some rank."""
    expected = make().plain(data, without={3})
    make().guarded(folder, data, {"checkpoint.every": 5}, steps=7)
    job = make()
    assert_same_bits(job.guarded(folder, data), expected)
    assert job.indices[0] == 7 and job.actions == ["skip"]


def with_a_bad_batch(rank=0):
    data = batches(10, seed=rank)
    if rank == 0:
        data[3][0][0, 0] = NAN
    return data


def test_weights_that_are_offloaded_to_the_host_draw_on_the_gpu(tmp_path):
    def make():
        offloaded = CPUOffloadPolicy()
        return DeviceJob(
            "cuda", model=with_dropout, wrap=lambda model: fully_shard(model, offload_policy=offloaded)
        )

    def train(rank):
        dist.destroy_process_group()
        dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
        assert_skip_and_resume_are_exact(make, tmp_path, with_a_bad_batch())

    on_gpus(1, train)


def test_a_model_that_is_spread_over_two_gpus_draws_on_both(tmp_path):
    require_gpus(2)

    def spread(model):
        model.fc2.to(1)
        model.drop.register_forward_pre_hook(lambda module, inputs: inputs[0].to(1))
        model.register_forward_hook(lambda module, inputs, output: output.to(0))
        return model

    def train(rank):
        dist.destroy_process_group()
        for fused in (False, True):
            make = functools.partial(DeviceJob, "cuda", model=with_dropout, wrap=spread, fused=fused)
            assert_skip_and_resume_are_exact(make, tmp_path / str(fused), with_a_bad_batch())

    on_gpus(1, train)


@pytest.mark.parametrize("fused", [pytest.param(False, marks=pytest.mark.extra), True])
def test_ranks_that_never_set_their_device_get_no_context_on_another(tmp_path, fused):
    require_gpus(2)

    def train(rank):
        def make():
            return DeviceJob(
                f"cuda:{rank}", fused=fused, wrap=lambda model: DistributedDataParallel(model, [rank])
            )

        # This check of torch's own asks the current device, whichever that is.
        torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda optimizer: None
        dist.destroy_process_group()
        dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=rank, world_size=2)
        assert_skip_and_resume_are_exact(make, tmp_path, with_a_bad_batch(rank))
        assert not imitation.IS_ACTIVE or (imitation.contexts(), imitation.counts().communicators) == (
            [rank],
            1,
        )
        dist.destroy_process_group()

    on_ranks(2, train)
