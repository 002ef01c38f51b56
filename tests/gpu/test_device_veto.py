"""A fused optimizer is vetoed on the device, and the host learns of it only after the step."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.optim import SGD, Adam, AdamW

from tests.support.device_job import DeviceJob, on_accelerators
from tests.support.training import NAN, assert_same_bits, batches, mlp

NO_SNAPSHOTS = {"snapshot.memory": 0}
OPTIMIZERS = {
    "AdamW": partial(AdamW, lr=1e-2),
    "AMSGrad": partial(Adam, lr=1e-2, amsgrad=True),
    "SGD": partial(SGD, lr=1e-2),
    "momentum": partial(SGD, lr=1e-2, momentum=0.9),
}


def with_errors(errors, count=30):
    data = batches(count)
    for place, error in errors.items():
        data[place][1][0] += error
    return data


@pytest.mark.parametrize("scale", [None, 64.0])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@on_accelerators
def test_a_skip_needs_no_restore_point(tmp_path, device, optimizer, scale):
    make = partial(DeviceJob, device, fused=True, optimizer=OPTIMIZERS[optimizer], scale=scale)
    job, data = make(), with_errors({22: NAN, 26: 1e6})
    assert_same_bits(job.guarded(tmp_path, data, NO_SNAPSHOTS), make().plain(data, without={22, 26}))
    assert [(each.kind, each.actions) for each in job.incidents] == [
        ("non_finite", ("skip",)),
        ("gradient_spike", ("skip",)),
    ]
    assert job.runs <= len(data) + 2 * 3
    assert not hasattr(job.optimizer, "found_inf")


@pytest.mark.parametrize("scale", [None, 64.0])
@pytest.mark.parametrize("place", [0, 1, 2])
@on_accelerators
def test_a_skip_among_the_first_steps(tmp_path, device, place, scale):
    make = partial(DeviceJob, device, fused=True, scale=scale)
    job, data = make(), with_errors({place: NAN}, count=6)
    assert_same_bits(job.guarded(tmp_path, data, NO_SNAPSHOTS), make().plain(data, without={place}))
    assert job.actions == ["skip"]


@on_accelerators
def test_the_scalers_own_skips_are_no_incidents(tmp_path, device):
    def make():
        job = DeviceJob(device, fused=True, half=torch.float16, model=mlp, scale=2.0**14)
        job.scaler.set_growth_interval(3)
        return job

    job, scales = make(), []
    bits = job.guarded(tmp_path, batches(45), body=lambda _: scales.append(job.scaler.get_scale()))
    assert_same_bits(bits, make().plain(batches(45)))
    assert job.incidents == [] and any(now < before for before, now in pairwise(scales[25:]))


@on_accelerators
def test_gradients_that_the_script_zeroes_after_the_update_are_still_known_to_be_infinite(tmp_path, device):
    def make():
        job = DeviceJob(device, fused=True, model=mlp)
        job.bare.fc2.bias.register_hook(lambda gradient: gradient * (torch.inf if gradient > 50 else 1))
        job.after_update = partial(job.optimizer.zero_grad, set_to_none=False)
        return job

    job, data = make(), with_errors({25: -1e4})
    assert_same_bits(job.guarded(tmp_path, data), make().plain(data, without={25}))
    assert [(each.kind, each.actions) for each in job.incidents] == [("non_finite", ("skip",))]


@pytest.mark.parametrize("error", [NAN, 1e6])
@on_accelerators
def test_a_step_that_updates_twice_commits_both_or_neither(tmp_path, device, error):
    class Twice(DeviceJob):
        def step(self, batch):
            return sum(
                DeviceJob.step(self, half).detach()
                for half in zip(*(each.chunk(2) for each in batch), strict=True)
            )

    job, data = Twice(device, fused=True, model=mlp), with_errors({22: error})
    data[26][1][-1] += error
    assert_same_bits(
        job.guarded(tmp_path, data), Twice(device, fused=True, model=mlp).plain(data, without={22, 26})
    )
    assert job.actions == ["skip"] * 2
