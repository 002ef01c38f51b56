"""Each remedy on an accelerator, where no tensor of the guard's may be on the wrong device."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR

from tests.support.device_job import DeviceJob, on_accelerators
from tests.support.faults import overflowing_mlp, sparsity, standardised_mlp
from tests.support.training import assert_same_bits, batches, layers, mlp

fused_or_not = pytest.mark.parametrize("fused", [False, True])


def linear():
    return layers(fc=torch.nn.Linear(6, 1))


@fused_or_not
@on_accelerators
def test_a_healthy_run_with_recomputed_steps_has_the_plain_bits(tmp_path, device, fused):
    job, data = DeviceJob(device, fused=fused), batches(30)
    bits = job.guarded(tmp_path, data, {"recompute_every": 10, "checkpoint.every": 10})
    assert_same_bits(bits, DeviceJob(device, fused=fused).plain(data))
    assert (job.incidents, job.runs) == ([], 30 + 2 * 2)


@fused_or_not
@pytest.mark.parametrize("config", [{}, {"snapshot.memory": 0}], ids=["from memory", "from storage"])
@on_accelerators
def test_a_rollback_with_a_lower_rate_ends_as_a_run_at_that_rate(tmp_path, device, fused, config):
    def make(lr):

        constant = partial(ExponentialLR, gamma=1.0)
        return DeviceJob(device, fused=fused, model=linear, optimizer=partial(SGD, lr=lr), schedule=constant)

    job, data = make(1.2), batches(45)
    weights = job.guarded(tmp_path, data, {"lr_trial_steps": 0, **config})[0]
    assert_same_bits(weights, make(0.6).plain(data)[0])
    assert job.actions == ["rollback", "lower_lr"]


@fused_or_not
@on_accelerators
def test_trial_runs_choose_a_rate(tmp_path, device, fused):
    job = DeviceJob(device, fused=fused, model=mlp, optimizer=partial(SGD, lr=1.5))
    job.guarded(tmp_path, batches(70))
    assert "lower_lr" in job.actions and job.final_loss() < 0.2


@pytest.mark.parametrize(("fused", "scale"), [(False, None), (True, None), (True, 256.0)])
@on_accelerators
def test_an_fp16_overflow_ends_as_a_run_in_bf16(tmp_path, device, fused, scale):
    make = partial(DeviceJob, device, fused=fused, model=overflowing_mlp, scale=scale)
    job = make(half=torch.float16)
    assert_same_bits(job.guarded(tmp_path, batches(12)), make(half=torch.bfloat16).plain(batches(12)))
    assert [(each.actions, each.where) for each in job.incidents] == [(("change_precision",), "down")]


@on_accelerators
def test_half_weights_get_master_copies_that_survive_a_restart(tmp_path, device):
    make = partial(DeviceJob, device, model=lambda: mlp().half(), optimizer=partial(Adam, lr=1e-2))
    job, data = make(), batches(16)
    expected = job.guarded(tmp_path / "unbroken", data)
    assert job.actions == ["change_precision"]
    make().guarded(tmp_path / "resumed", data, steps=8)
    assert_same_bits(make().guarded(tmp_path / "resumed", data, steps=16), expected)


@pytest.mark.parametrize(
    "keys", [{}, {"scope": "global"}, {"structure": "2:4"}, {"structure": "channel"}], ids=str
)
@on_accelerators
def test_pruning_goes_on_exactly_after_a_restart(tmp_path, device, keys):
    config = {"pruning": {"final_sparsity": 0.5, "end_step": 8, "frequency": 2, **keys}}
    job, data = DeviceJob(device, fused=True, model=mlp), batches(12)
    expected = job.guarded(tmp_path / "unbroken", data, config)
    assert max(map(sparsity, job.model.parameters())) >= 0.5
    DeviceJob(device, fused=True, model=mlp).guarded(tmp_path / "resumed", data, config, steps=5)
    resumed = DeviceJob(device, fused=True, model=mlp)
    assert_same_bits(resumed.guarded(tmp_path / "resumed", data, config, steps=12), expected)


@fused_or_not
@on_accelerators
def test_a_channel_that_pruning_emptied_gets_a_weight_back(tmp_path, device, fused):
    job = DeviceJob(device, fused=fused, model=standardised_mlp)
    keys = {"initial_sparsity": 0.3, "final_sparsity": 0.75, "end_step": 8, "frequency": 2, "include": "fc1"}
    job.guarded(tmp_path, batches(12), {"pruning": keys})
    assert job.actions == ["adjust_pruning"]
    assert job.model.fc1.weight.any(1).all() and sparsity(job.model.fc1.weight) == 0.75


@fused_or_not
@on_accelerators
def test_bad_optimizer_state_is_reset(tmp_path, device, fused):
    job = DeviceJob(device, fused=fused, model=mlp)
    state = job.optimizer.state
    job.after_update = lambda: (
        job.run.index == 5 and state[job.model.fc2.weight]["exp_avg_sq"][0, 3].fill_(-1)
    )
    job.guarded(tmp_path, batches(10))
    assert [(each.step, each.where, each.actions) for each in job.incidents] == [
        (6, "fc2.weight", ("reset_optimizer",))
    ]
    assert [int(state[each]["step"]) for each in job.model.parameters()] == [10, 10, 4, 10]


@pytest.mark.parametrize(("fused", "scale"), [(False, None), (True, None), (True, 1024.0)])
@on_accelerators
def test_frequent_spikes_turn_on_clipping(tmp_path, device, fused, scale):
    def train(device, **options):
        job = DeviceJob(device, model=mlp, optimizer=partial(SGD, lr=0.02), error=F.l1_loss, **options)
        job.guarded(tmp_path / device, data, {"on_loss_rise": "warn"})
        assert job.actions == ["skip"] * 5 + ["rollback", "clip_gradients"]
        return job.model.cpu().state_dict()

    data = [(x * (1e3 if at >= 20 and at % 4 == 0 else 1), y) for at, (x, y) in enumerate(batches(50))]
    torch.testing.assert_close(train(device, fused=fused, scale=scale), train("cpu"), atol=1e-3, rtol=0)
