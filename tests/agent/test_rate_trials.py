"""The lower rate is chosen by trial, and only actions that can take effect are listed."""

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler

import guard
from guard.runs.run_folder import RunFolder
from tests.support.training import NAN, Job, assert_same_bits, batches, mse

pytestmark = pytest.mark.slow

JUMP = 60


def jumping():
    """The rate leaps to about ten times the highest that is stable."""
    return Job(
        lambda: nn.Linear(6, 1),
        lambda parameters: SGD(parameters, 0.1),
        schedule=lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < JUMP else 80),
    )


def test_one_rollback_finds_the_rate_wherever_the_restore_points_fell(tmp_path):
    data, results = batches(30), []
    for name, config in (("near", {"checkpoint.every": 10}), ("far", {"snapshot.memory": 0})):
        job = jumping()
        bits = job.guarded(tmp_path / name, data, config, steps=110)
        (cut,) = [each for each in job.incidents if "lower_lr" in each.actions]
        factor = RunFolder(tmp_path / name, "job").read_record().overrides.latest.lr_factor
        assert all(
            f"at {share} times the script's learning rate: failed" in cut.message for share in (0.5, 0.25)
        )
        assert factor <= 1 / 16 and job.final_loss() < 0.02
        results.append([bits, cut.step, factor])
    assert_same_bits(*results)


def test_trials_pass_over_a_bad_batch_and_call_no_callback(tmp_path):
    data, job, epochs = batches(120), jumping(), []
    data[100][0][0, 0] = NAN
    job.guarded(tmp_path, data, epochs=1, on_epoch_end=epochs.append)
    assert job.actions.count("lower_lr") == 1 and job.incidents[-1].actions == ("skip",)
    assert epochs == [0] and job.final_loss() < 0.02


def test_updates_by_hand_end_in_a_halt_that_claims_no_remedy(tmp_path):
    torch.manual_seed(0)
    model = nn.Linear(6, 1)

    def step(batch):
        loss = mse(model, batch)
        for parameter, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            parameter.data -= (0.1 if run.index < JUMP else 1.2) * gradient
        return loss

    weights = list(model.parameters())
    run = guard.watch(model, SGD(weights, 0.1), dir=tmp_path)
    with pytest.raises(guard.Halted, match="no watched optimizer has a learning rate"):
        list(run.train(step, batches(120)))
    assert [each.actions for each in run.incidents] == [("rollback", "halt")]
