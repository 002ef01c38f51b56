"""Precision is widened a rung at a time, over the user's own autocast, casts and GradScaler."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import guard
from tests.support.faults import adam_at, around, mse_in_half, overflowing_mlp, sgd
from tests.support.ranks import on_ranks
from tests.support.training import Job, assert_same_bits, batches, mlp, mse, mse_under_fp16


def types_seen(module):
    seen = []
    module.register_forward_hook(lambda _, inputs, output: seen.append(output.dtype))
    return seen


def mse_under_bf16(model, batch):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return F.mse_loss(model(batch[0]).float(), batch[1])


@pytest.mark.parametrize("scale", [None, 256.0])
def test_an_fp16_overflow_ends_as_a_run_that_was_in_bf16_all_along(tmp_path, scale):
    data = batches(25)
    expected = Job(overflowing_mlp, loss=mse_under_bf16, scale=scale).plain(data)
    job = Job(overflowing_mlp, loss=mse_under_fp16, scale=scale)
    assert_same_bits(job.guarded(tmp_path, data), expected)
    (incident,) = job.incidents
    assert (incident.actions, incident.phase, incident.where) == (("change_precision",), "forward", "down")
    with torch.autocast("cpu", dtype=torch.float16):
        assert job.model.up(data[0][0]).dtype is torch.float16


@pytest.mark.parametrize("wrap", ["compile", "checkpoint"])
def test_it_reaches_compiled_and_recomputed_code(tmp_path, wrap):
    def recomputed(model, batch):
        return mse_under_fp16(lambda x: checkpoint(model, x, use_reentrant=False), batch)

    loss = torch.compile(mse_under_fp16, backend="eager") if wrap == "compile" else recomputed
    expected = Job(overflowing_mlp, loss=mse_under_bf16).plain(batches(6))
    assert_same_bits(Job(overflowing_mlp, loss=loss).guarded(tmp_path, batches(6)), expected)


def test_what_bf16_rounds_away_goes_on_to_fp32(tmp_path):
    def activation(x):
        return x * 1e-4 / ((1 + 1e-4 * x.sigmoid().round().clamp(min=1)) - 1)

    job = Job(around(activation), loss=mse_under_fp16)
    seen = types_seen(job.model.fc1)
    job.guarded(tmp_path, batches(20))
    assert list(dict.fromkeys(seen)) == [torch.float16, torch.bfloat16, torch.float32]
    assert job.actions == ["change_precision"]
    assert "to fp32" in job.incidents[0].message


def test_it_covers_a_loss_that_casts_by_hand(tmp_path):
    def loss(model, batch):
        error = (300 * (model(batch[0]) - batch[1])).half()
        return (error * error).mean().float() / 9e4

    job = Job(mlp, loss=loss)
    job.guarded(tmp_path, batches(50))
    assert [(each.phase, each.actions) for each in job.incidents] == [("loss", ("change_precision",))]
    assert job.final_loss() < 0.1


def test_a_scale_that_collapses_in_fp16_is_cured_and_its_steps_are_given_back(tmp_path):
    def activation(x):
        return F.relu(x) + (x * 1e-8).square().add(1e-12).sqrt()

    job = Job(around(activation), loss=mse_under_fp16, scale=1024.0)
    job.guarded(tmp_path, batches(60))
    (incident,) = job.incidents
    assert (incident.kind, incident.where) == ("scale_collapse", "act")
    assert incident.actions == ("rollback", "change_precision")
    assert job.scaler.get_scale() == 1024.0
    assert job.optimizer.state[job.model.fc1.weight]["step"] == 60


@pytest.mark.parametrize(
    ("loss", "precision", "dtype"),
    [(mse, "bf16", torch.bfloat16), (mse, "fp16", torch.float16), (mse_under_fp16, "fp32", torch.float32)],
)
def test_the_config_sets_the_starting_point(tmp_path, loss, precision, dtype):
    job = Job(mlp, loss=loss)
    seen = types_seen(job.model.fc1)
    job.guarded(tmp_path, batches(5), {"precision": precision})
    assert (set(seen), job.incidents) == ({dtype}, [])


def test_the_ladder_goes_on_from_a_configured_fp16(tmp_path):
    job = Job(overflowing_mlp)
    seen = types_seen(job.model.up)
    job.guarded(tmp_path, batches(5), {"precision": "fp16"})
    assert (seen[0], seen[-1], job.actions) == (torch.float16, torch.bfloat16, ["change_precision"])


def half_job(**options):
    return Job(lambda: mlp().half(), adam_at(1e-2), mse_in_half, **options)


def test_half_weights_get_master_copies_that_survive_a_restart(tmp_path):
    job, data = half_job(), batches(50)
    expected = job.guarded(tmp_path / "unbroken", data)
    assert [(each.step, each.phase, each.actions) for each in job.incidents] == [
        (0, "optimizer", ("change_precision",))
    ]
    assert job.model.fc1.weight.dtype is torch.float16
    assert job.final_loss() < 0.1
    half_job().guarded(tmp_path / "resumed", data, steps=20)
    resumed = half_job()
    assert_same_bits(resumed.guarded(tmp_path / "resumed", data, steps=50), expected)
    assert resumed.actions == ["change_precision"]


@pytest.mark.parametrize("foreach", [False, True])
def test_a_half_gan_is_blamed_on_the_update_that_spoilt_the_second_loss(tmp_path, foreach):
    torch.manual_seed(0)
    generator, critic = nn.Linear(6, 6).half(), mlp().half()
    first, second = (torch.optim.Adam(each.parameters(), foreach=foreach) for each in (critic, generator))

    def step(batch):
        fake = generator(torch.randn(24, 6).half())
        first.zero_grad()
        (F.softplus(critic(fake.detach())) + F.softplus(-critic(batch[0].half()))).mean().backward()
        first.step()
        second.zero_grad()
        (loss := F.softplus(-critic(fake)).mean()).backward()
        second.step()
        return loss

    run = guard.watch({"G": generator, "D": critic, "first": first, "second": second}, dir=tmp_path)
    assert len(list(run.train(step, batches(10)))) == 10
    (incident,) = run.incidents
    assert (incident.step, incident.phase, incident.actions) == (0, "optimizer", ("change_precision",))
    assert incident.where.startswith("D.fc")
    for parameter in (*generator.parameters(), *critic.parameters()):
        assert parameter.dtype is torch.float16
        assert parameter.isfinite().all()


def test_half_weights_are_widened_under_a_live_ddp_wrapper(tmp_path):
    def scenario(rank):
        job = Job(lambda: overflowing_mlp().half(), sgd(0.03), mse_in_half)
        weights = job.guarded(tmp_path, batches(30, rank))[0]
        assert job.actions == ["change_precision"]
        assert weights["up.weight"].dtype is torch.bfloat16
        assert job.final_loss() < job.losses[0]
        return weights

    assert_same_bits(*on_ranks(2, scenario))
