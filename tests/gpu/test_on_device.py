"""The promises on a CUDA device. Each test also runs on the CPU, which keeps it in working order."""

import pytest
import torch
import torch.nn.functional as F

import guard
from guard_agents.restore.host_copy import host_copy
from guard_agents.tensors.fingerprint import fingerprints
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp, once, stateful_mlp


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


class DeviceJob(Job):
    def __init__(self, device, *, fused=False, half=None, model=stateful_mlp, seed=0):
        def loss(model, batch):
            with torch.autocast(device, half, enabled=half is not None):
                return F.mse_loss(model(batch[0].to(device)).float(), batch[1].to(device))

        def optimizer(parameters):
            return torch.optim.AdamW(parameters, lr=1e-2, fused=fused)

        super().__init__(lambda: model().to(device), optimizer, loss, seed=seed)
        self.device = device
        self.scaler = torch.amp.GradScaler(device, init_scale=2.0**18, enabled=half is torch.float16)

    def bits(self):
        return [*super().bits(), torch.rand(4, device=self.device)]


@pytest.mark.parametrize("half", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fused", [False, True])
def test_a_skip_leaves_no_trace(tmp_path, device, fused, half):
    data = batches(40)
    data[21][0][0, 0] = NAN
    job = DeviceJob(device, fused=fused, half=half)
    bits = job.guarded(tmp_path, data)
    assert_same_bits(bits, DeviceJob(device, fused=fused, half=half).plain(data, without={21}))
    assert job.actions == ["skip"]


def test_a_resume_is_exact(tmp_path, device):
    DeviceJob(device, fused=True).guarded(tmp_path, batches(30), steps=13)
    bits = DeviceJob(device, fused=True, seed=5).guarded(tmp_path, batches(30))
    assert_same_bits(bits, DeviceJob(device, fused=True).plain(batches(30)))


def test_an_update_that_landed_is_taken_back_from_a_snapshot(tmp_path, device):
    job, is_first = DeviceJob(device), once()
    job.after_update = lambda: job.run.index == 17 and is_first() and job.bare.fc1.weight.data.mul_(NAN)
    assert_same_bits(job.guarded(tmp_path, batches(30)), DeviceJob(device).plain(batches(30)))
    assert job.actions == ["retry"]


def test_a_fault_in_the_backward_pass_is_traced_to_its_line(tmp_path, device):
    job = DeviceJob(device, model=mlp)
    job.bare.fc1.register_forward_hook(lambda module, inputs, output: output + (0 * output).sqrt())
    with pytest.raises(guard.Halted, match="sqrt") as halt:
        job.guarded(tmp_path, batches(5))
    assert halt.value.incident.phase == "backward" and "test_on_device.py" in halt.value.incident.source


def test_copies_are_pinned_and_keep_their_fingerprints(device):
    tensors = [torch.randn(1500, 1500, device=device).to(kind) for kind in (torch.float32, torch.bfloat16)]
    copies = host_copy({"tensors": tensors})["tensors"]
    assert fingerprints(copies) == fingerprints(tensors)
    assert device == "cpu" or all(copy.is_pinned() for copy in copies)


def test_two_ranks_skip_together(tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")

    def train(rank):
        data, job = batches(20, seed=rank), DeviceJob(device)
        if rank == 1:
            data[9][0][0, 0] = NAN
        assert_same_bits(job.guarded(tmp_path, data), DeviceJob(device).plain(data, without={9}))
        return [(incident.step, incident.rank) for incident in job.incidents]

    assert on_ranks(2, train, backend="nccl" if device == "cuda" else "gloo") == [[(9, 1)]] * 2
