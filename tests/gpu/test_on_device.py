"""The promises on the CPU and on a CUDA device."""

import pytest
import torch

import guard
from tests.support.device_job import DeviceJob, on_each_device, on_gpus
from tests.support.ranks import on_ranks
from tests.support.training import NAN, assert_same_bits, batches, mlp, once


@pytest.mark.parametrize("half", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fused", [False, True])
@on_each_device
def test_a_skip_leaves_no_trace(tmp_path, device, fused, half):
    data = batches(40)
    data[21][0][0, 0] = NAN
    job = DeviceJob(device, fused=fused, half=half)
    bits = job.guarded(tmp_path, data)
    assert_same_bits(bits, DeviceJob(device, fused=fused, half=half).plain(data, without={21}))
    assert job.actions == ["skip"]


@on_each_device
def test_a_resume_is_exact(tmp_path, device):
    DeviceJob(device, fused=True).guarded(tmp_path, batches(30), steps=13)
    bits = DeviceJob(device, fused=True, seed=5).guarded(tmp_path, batches(30))
    assert_same_bits(bits, DeviceJob(device, fused=True).plain(batches(30)))


@on_each_device
def test_an_update_that_landed_is_taken_back_from_a_snapshot(tmp_path, device):
    job, is_first = DeviceJob(device), once()
    job.after_update = lambda: job.run.index == 17 and is_first() and job.bare.fc1.weight.data.mul_(NAN)
    assert_same_bits(job.guarded(tmp_path, batches(30)), DeviceJob(device).plain(batches(30)))
    assert job.actions == ["retry"]


@on_each_device
def test_a_fault_in_the_backward_pass_is_traced_to_its_line(tmp_path, device):
    job = DeviceJob(device, model=mlp)
    hooks = [lambda module, inputs, output: output + (0 * output).sqrt()]
    job.bare.fc1.register_forward_hook(hooks[0])
    with pytest.raises(guard.Halted, match="sqrt") as halt:
        job.guarded(tmp_path, batches(5))
    assert halt.value.incident.phase == "backward"
    assert halt.value.incident.source.endswith(f":{hooks[0].__code__.co_firstlineno}")


@on_each_device
def test_two_ranks_skip_together(tmp_path, device):
    def train(rank):
        data, job = batches(20, seed=rank), DeviceJob(device)
        if rank == 1:
            data[9][0][0, 0] = NAN
        assert_same_bits(job.guarded(tmp_path, data), DeviceJob(device).plain(data, without={9}))
        return [(incident.step, incident.rank) for incident in job.incidents]

    assert (on_gpus if device == "cuda" else on_ranks)(2, train) == [[(9, 1)]] * 2
