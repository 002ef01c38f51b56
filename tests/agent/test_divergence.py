"""A loss that stays up is rolled back to before it began, and trained again with a lower rate."""

import math
import socket

import pytest
import torch
from torch.optim import lr_scheduler

import guard
from guard.runs.run_folder import RunFolder
from guard_agents.checkpoints.store import CheckpointStore
from tests.support.ranks import on_ranks
from tests.support.training import NAN, FaultySGD, Job, assert_same_bits, batches, mlp

STEPS = 260


def sgd(lr):
    return lambda parameters: torch.optim.SGD(parameters, lr=lr)


def warming_up():
    """The rate climbs until step 150, and passes the stable one on the way."""
    return Job(
        mlp, sgd(1.2), schedule=lambda o: lr_scheduler.LambdaLR(o, lambda step: min(1, (step + 1) / 150))
    )


def is_lost(job, data):
    job.plain(data)
    return not job.loss(job.model, data[0]).item() < 0.5


def states(folder):
    store = CheckpointStore(
        RunFolder(folder, "job").checkpoints_url, keep=100, group=None, on_report=lambda _: None
    )
    try:
        return [(report.step, str(report.state)) for report in store.list()]
    finally:
        store.close()


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_warm_up_past_the_stable_rate(tmp_path, world_size):
    def train(rank):
        data = batches(STEPS, seed=rank)
        assert is_lost(warming_up(), data)
        job = warming_up()
        job.guarded(tmp_path, data, {"checkpoint.every": 25})
        return job.final_loss(), job.actions, job.bits()[0], job.indices[-1]

    results = on_ranks(world_size, train)
    for loss, actions, weights, last in results:
        assert loss < 0.1 and last == STEPS - 1
        assert {"rollback", "lower_lr"} <= set(actions) <= {"rollback", "lower_lr", "skip", "clip_gradients"}
        assert_same_bits(weights, results[0][2])


SCHEDULES = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1.0),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 40, 0.98),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 2000),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(
        o, 1.5, total_steps=400, div_factor=1.01, cycle_momentum=False
    ),
    "warm restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 30, eta_min=1.0),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_lowered_rate_survives_the_scheduler_and_a_restart(tmp_path, schedule):
    def share_of_the_rate_that_lands(steps):
        job, shares = Job(mlp, sgd(1.5), schedule=SCHEDULES[schedule]), {}
        bias, seen = job.bare.fc2.bias, {}

        def before_update():
            seen.update(bias=bias.item(), asked=bias.grad.item() * job.optimizer.param_groups[0]["lr"])

        def note(index):
            if abs(seen["asked"]) > 1e-3:
                shares[index] = (seen["bias"] - bias.item()) / seen["asked"]

        job.before_update = before_update
        job.guarded(tmp_path, batches(120), body=note, steps=steps)
        return job, [shares[index] for index in sorted(shares)[-30:]]

    first, before = share_of_the_rate_that_lands(80)
    factor = RunFolder(tmp_path, "job").read_record().overrides.latest.lr_factor
    second, after = share_of_the_rate_that_lands(120)
    assert "lower_lr" in first.actions and second.indices[0] == 80 and second.actions == first.actions
    assert before + after == pytest.approx([factor] * 60, rel=1e-2) and factor < 1


def test_the_rollback_goes_to_before_a_slow_rise_began(tmp_path):
    job, onset = Job(mlp, sgd(0.05)), 150

    def corrode_weights_on_the_first_pass():
        if job.run.index >= onset and not job.actions:
            job.bare.fc2.weight.data.mul_(1 - 0.004 * (job.run.index - onset))

    job.after_update = corrode_weights_on_the_first_pass
    job.guarded(tmp_path, batches(400), {"checkpoint.every": 10, "snapshot.memory": 0})
    went_back_to = next(
        now for before, now in zip(job.indices, job.indices[1:], strict=False) if now < before
    )
    (incident,) = [each for each in job.incidents if each.actions]
    assert incident.kind == "divergence" and incident.step > onset + 25
    assert went_back_to <= onset + 10 and job.final_loss() < 0.05


def test_a_run_that_ends_in_a_rise_says_so(tmp_path):
    def overshoot():
        job.bare.fc2.bias.data += 3 * (job.run.index == 200)

    job = Job(mlp, lambda parameters: FaultySGD(parameters, 0.002, overshoot))
    job.guarded(tmp_path, batches(215))
    (warning,) = job.incidents
    assert "still high when" in warning.message and dict(states(tmp_path))[215] == "verified"


def test_a_rise_that_belongs_to_the_data_is_let_be(tmp_path):
    data = batches(400)
    for _, targets in data[200:]:
        targets += torch.randn(
            targets.shape, generator=torch.Generator().manual_seed(int(targets[0].abs() * 1e6))
        )
    job = Job(mlp)
    job.guarded(tmp_path, data)
    overrides = RunFolder(tmp_path, "job").read_record().overrides
    assert job.indices[-1] == 399 and "not to blame" in " ".join(each.message for each in job.incidents)
    assert (overrides.latest.lr_factor, overrides.latest.clip_norm) == (1, None)


def test_a_fault_that_nothing_cures_ends_in_a_halt_with_healthy_state(tmp_path):
    def train(rank):
        job = Job(mlp, sgd(0.05))
        job.after_update = lambda: job.run.index >= 130 and job.bare.fc1.weight.data.mul_(NAN)
        with pytest.raises(guard.Halted) as halt:
            job.guarded(tmp_path, batches(400, seed=rank), {"checkpoint.every": 20, "checkpoint.keep": 1})
        return halt.value.incident, job.loss(job.bare, batches(1)[0]).item()

    for incident, loss in on_ranks(2, train):
        assert "halt" in incident.actions and incident.step == 130 and loss < 0.1
    assert "healthy" in dict(states(tmp_path)).values()
    assert RunFolder(tmp_path, "job").read_record().overrides.latest.lr_factor == 1


def test_mode_halt_stops_at_the_first_fault(tmp_path):
    data, job = batches(30), Job()
    data[12][0][0, 0] = NAN
    with pytest.raises(guard.Halted, match="the mode is `halt`"):
        job.guarded(tmp_path, data, {"mode": "halt"})
    assert_same_bits(job.bits()[:4], Job().plain(data, steps=12)[:4])


def test_mode_observe_reports_and_changes_nothing(tmp_path):
    data, job = batches(30), Job()
    data[12][0][0, 0] = NAN
    bits = job.guarded(tmp_path, data, {"mode": "observe"})
    assert_same_bits(bits, Job().plain(data))
    assert job.incidents[0].step == 12 and not job.actions and math.isnan(job.losses[29])


@pytest.fixture
def coordinator_is_down(monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("GUARD_ADDRESS", f"127.0.0.1:{reserved.getsockname()[1]}")
        yield


def test_without_the_coordinator_rank_0_decides_alike(tmp_path, coordinator_is_down, monkeypatch):
    data, config = batches(STEPS), {"decision_timeout": 0.5, "checkpoint.every": 10}
    data[7][0][0, 0] = NAN
    alone = (job := warming_up()).guarded(tmp_path / "alone", data, config)
    assert job.incidents[0].actions == ("skip",) and job.indices[:9] == [0, 1, 2, 3, 4, 5, 6, 8, 9]
    assert "lower_lr" in job.actions and job.final_loss() < 0.5
    monkeypatch.delenv("GUARD_ADDRESS")
    assert_same_bits(alone, warming_up().guarded(tmp_path / "served", data, config))
