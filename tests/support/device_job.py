"""The small training job on any device, and a way to run one test on each."""

import functools
import sys

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from torch.utils import backend_registration

from tests.support import accelerator
from tests.support.accelerator import DEVICE
from tests.support.ranks import on_ranks
from tests.support.training import CountsRuns, Job, stateful_mlp

_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
_STAND_IN = pytest.param(DEVICE, marks=[pytest.mark.slow, pytest.mark.extra])


def _on_stand_in(function, **arguments):
    """Return `function(**arguments)`, from a new process that has the device and no process group."""
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot have a device that is written in Python")
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    return on_ranks(1, _main, function, arguments)[0]


def _main(rank, function, arguments):
    torch.distributed.destroy_process_group()
    accelerator.install()
    result = function(**arguments)
    assert not accelerator.refusals, accelerator.refusals[0]
    return result


def on_devices(*devices):
    """Gives the test a `device`. For the stand-in, the test runs in a process of its own."""

    def decorate(test):
        @pytest.mark.parametrize("device", devices)
        @functools.wraps(test)
        def run(device, **arguments):
            if device == DEVICE:
                _on_stand_in(test, device=device, **arguments)
            else:
                test(device=device, **arguments)

        return run

    return decorate


on_each_device = on_devices("cpu", _STAND_IN, _CUDA)
on_accelerators = on_devices(_STAND_IN, _CUDA)
on_stand_in = on_devices(_STAND_IN)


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
            with torch.autocast(device, half, enabled=half is not None):
                return error(model(inputs.to(next(model.parameters()).dtype)).float(), targets)

        scale = options.pop("scale", 2.0**18 if half is torch.float16 else None)
        optimizer = optimizer or functools.partial(torch.optim.AdamW, lr=1e-2)
        super().__init__(
            lambda: model().to(device), functools.partial(optimizer, fused=fused), loss, **options
        )
        self.device = device
        self.scaler = torch.amp.GradScaler(device, init_scale=scale or 1.0, enabled=scale is not None)

    def step(self, batch):
        self.runs += 1
        return super().step(batch)

    def bits(self):
        return [*super().bits(), torch.rand(4, device=self.device)]
