"""Checks, diagnosis, rollback, precision and pruning on a model that FSDP2 has sharded over two ranks."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.support.faults import (
    around,
    assert_untouched,
    first_of_skips,
    halt_at_once,
    line_of,
    mse_in_half,
    overflowing_mlp,
    root_of_squares,
    sgd,
    sparsity,
    standardised_mlp,
)
from tests.support.ranks import on_ranks
from tests.support.training import NAN, Job, assert_same_bits, batches, mlp, mse, mse_under_fp16, once


def sharded_job(*args, dtype=None, **options):
    def shard(model):
        policy = MixedPrecisionPolicy(param_dtype=dtype)
        for layer in model:
            if isinstance(layer, nn.Linear):
                fully_shard(layer, mp_policy=policy)
        return fully_shard(model, mp_policy=policy)

    return Job(*args, wrap=shard, **options)


def on_two_ranks(scenario):
    """Makes a test of `scenario(rank, folder)`. What the ranks return has to be equal."""

    def test(tmp_path):
        assert_same_bits(*on_ranks(2, scenario, tmp_path))

    return test


def mse_as_float(model, batch):
    return mse(lambda x: model(x).float(), batch)


@on_two_ranks
def test_a_healthy_run_keeps_its_bits(rank, folder):
    assert_untouched(sharded_job, folder, batches(15, rank))


@on_two_ranks
def test_a_bad_batch_on_one_rank_is_skipped_by_both(rank, folder):
    data = batches(15, rank)
    data[8][0][2] *= NAN if rank == 1 else 1
    incident = first_of_skips(sharded_job, folder, data, (8,))
    assert (incident.rank, incident.phase) == (1, "input")


@on_two_ranks
def test_a_gradient_spike_is_skipped(rank, folder):
    data = batches(20, rank)
    data[15][1][2] += 1e6 * rank
    assert first_of_skips(sharded_job, folder, data, (15,)).kind == "gradient_spike"


@on_two_ranks
def test_the_rank_of_a_backward_fault_is_found(rank, folder):
    def job():
        return sharded_job(around(lambda x: x.square().sqrt(), bias=False))

    data = batches(12, rank)
    data[6][0][2] *= rank
    incident = first_of_skips(job, folder, data, (6,))
    assert (incident.rank, incident.phase, incident.where) == (0, "backward", "act")


@on_two_ranks
def test_a_fault_in_the_code_halts_with_its_line(rank, folder):
    incident = halt_at_once(sharded_job(around(root_of_squares)), folder, batches(10, rank))
    assert (incident.phase, incident.where, incident.operation) == ("backward", "act", "sqrt")
    assert incident.source == line_of(root_of_squares, "sqrt")


@on_two_ranks
def test_a_transient_fault_is_retried(rank, folder):
    data, first_time = batches(12, rank), once()
    expected = sharded_job().plain(data)

    def glitchy(model, batch):
        return mse(model, batch) * (NAN if rank == 1 and job.run.index == 5 and first_time() else 1)

    job = sharded_job(loss=glitchy)
    assert_same_bits(job.guarded(folder, data), expected)
    assert [(each.actions, each.rank) for each in job.incidents] == [(("retry",), 1)]


@pytest.mark.parametrize("memory", ["1GiB", 0])
def test_a_blow_up_is_rolled_back(tmp_path, memory):
    def scenario(rank):
        job, data = sharded_job(mlp, sgd(1.0)), batches(40, rank)
        weights = job.guarded(tmp_path, data, {"snapshot.memory": memory})[0]
        assert {"rollback", "lower_lr"} <= set(job.actions)
        assert job.final_loss() < 0.2
        return weights

    assert_same_bits(*on_ranks(2, scenario))


@pytest.mark.parametrize(
    "options",
    [{"loss": mse_under_fp16}, {"loss": mse_as_float, "dtype": torch.float16}],
    ids=["autocast", "policy"],
)
def test_an_fp16_overflow_moves_to_bf16(tmp_path, options):
    def scenario(rank):
        job = sharded_job(overflowing_mlp, **options)
        job.guarded(tmp_path, batches(30, rank))
        (incident,) = job.incidents
        assert (incident.actions, incident.phase, incident.where) == (
            ("change_precision",),
            "forward",
            "down",
        )
        assert "to bf16" in incident.message
        assert job.final_loss() < job.losses[0]

    on_ranks(2, scenario)


@on_two_ranks
def test_half_weights_get_master_copies(rank, folder):
    def make():
        return sharded_job(lambda: mlp().half(), loss=mse_in_half)

    data, config = batches(40, rank), {"checkpoint.every": 10}
    job = make()
    expected = job.guarded(folder / "unbroken", data, config)
    assert job.actions == ["change_precision"]
    assert job.final_loss() < 0.2
    make().guarded(folder / "resumed", data, config, steps=20)
    assert_same_bits(make().guarded(folder / "resumed", data, config, steps=40), expected)


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_pruning_keeps_every_channel_alive_and_resumes(tmp_path, scope):
    pruning = {
        "initial_sparsity": 0.3,
        "final_sparsity": 0.75,
        "end_step": 20,
        "frequency": 5,
        "scope": scope,
    }

    def scenario(rank):
        job, data, config = sharded_job(standardised_mlp), batches(30, rank), {"pruning": pruning}
        expected = job.guarded(tmp_path / "unbroken", data, config)
        weights = expected[0]
        assert job.actions == ["adjust_pruning"]
        assert weights["fc1.weight"].any(1).all()
        both = torch.cat([weights["fc1.weight"].flatten(), weights["fc2.weight"].flatten()])
        assert sparsity(both) == pytest.approx(0.75, abs=0.01)
        sharded_job(standardised_mlp).guarded(tmp_path / "resumed", data, config, steps=12)
        resumed = sharded_job(standardised_mlp).guarded(tmp_path / "resumed", data, config, steps=30)
        assert_same_bits(resumed, expected)

    on_ranks(2, scenario)


@on_two_ranks
def test_an_exception_propagates_undiagnosed_if_asked_to(rank, folder):
    job = sharded_job()
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        job.guarded(folder, [*batches(3, rank), *batches(1, size=1)], {"on_step_error": "raise"})
    assert job.incidents == []
