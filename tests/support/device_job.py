"""The small training job on any device, and ways to run a test on a GPU or on the imitation of one."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.support.ranks import on_ranks
from tests.support.training import CountsRuns, Job, stateful_mlp

_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
on_each_device = pytest.mark.parametrize("device", ["cpu", _CUDA])
on_accelerators = pytest.mark.parametrize("device", [_CUDA])
on_one_and_two_gpus = pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.extra), 2])


def require_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


def on_gpus(world_size, function, *args, **options):
    """Return `function(rank, *args)` of each rank of an NCCL group, with its GPU as the current device."""
    return on_ranks(world_size, function, *args, backend="nccl", **options)


class DeviceJob(CountsRuns, Job):
    """Its batches come from the host, as a loader's do."""

    def __init__(
        self,
        device,
        *,
        fused=False,
        half=None,
        model=stateful_mlp,
        optimizer=None,
        error=F.mse_loss,
        **options,
    ):
        def loss(model, batch):
            inputs, targets = (each.to(device, non_blocking=True) for each in batch)
            with torch.autocast(torch.device(device).type, half, enabled=half is not None):
                return error(model(inputs.to(next(model.parameters()).dtype)).float(), targets)

        scale = options.pop("scale", 2.0**18 if half is torch.float16 else None)
        optimizer = optimizer or functools.partial(torch.optim.AdamW, lr=1e-2)
        super().__init__(
            lambda: model().to(device), functools.partial(optimizer, fused=fused), loss, **options
        )
        self.device = device
        self.scaler = torch.amp.GradScaler(
            torch.device(device).type, init_scale=scale or 1.0, enabled=scale is not None
        )

    def step(self, batch):
        self.runs += 1
        return super().step(batch)

    def bits(self):
        return [*super().bits(), torch.rand(4, device=self.device)]
