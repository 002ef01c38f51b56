"""A run may blow up before the detectors have a baseline."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.faults import adam_at, assert_untouched, halt_of, scaled, sgd
from tests.support.training import Job, assert_same_bits, batches, mlp, mse_under_fp16


@pytest.mark.parametrize(
    ("options", "factor", "bound"),
    [
        ({"optimizer": sgd(1)}, 1, 0.1),
        ({"optimizer": sgd(10)}, 1, 0.1),
        ({"optimizer": sgd(3, momentum=0.9)}, 1, 0.1),
        ({"optimizer": adam_at(5)}, 1, 0.1),
        ({"optimizer": sgd(0.03)}, 30, 0.5),
        ({"optimizer": sgd(2), "loss": mse_under_fp16, "scale": 128.0}, 1, 0.1),
    ],
    ids=["sgd", "sgd, far off", "momentum", "adam", "raw inputs", "fp16"],
)
def test_it_starts_again_with_a_lower_rate(tmp_path, options, factor, bound):
    job = Job(**{"model": mlp, **options})
    job.guarded(tmp_path, scaled(batches(120), factor))
    assert {"rollback", "lower_lr"} <= set(job.actions)
    assert "change_precision" not in job.actions
    assert len(set(job.indices)) >= 118
    assert job.final_loss() < bound


def test_a_distribution_that_refuses_what_the_blow_up_made(tmp_path):
    def loss(model, batch):
        mean = model(batch[0])
        spread = (-mean.detach().abs().mean()).exp()
        torch.distributions.Normal(
            mean, spread, validate_args=True
        )  # any `torch.compile` turns the default off
        return F.mse_loss(mean, batch[1])

    job = Job(mlp, sgd(1), loss)
    job.guarded(tmp_path, batches(60))
    assert (job.incidents[0].kind, job.incidents[0].actions) == ("step_error", ("rollback", "lower_lr"))
    assert job.final_loss() < job.losses[0] / 4


def test_a_rate_at_the_edge_of_stability_is_cut_again(tmp_path):
    job = Job(mlp, sgd(1.3))
    job.guarded(tmp_path, batches(120), {"lr_trial_steps": 0})
    assert [(each.kind, each.actions[-1]) for each in job.incidents[-1:]] == [("loss_spike", "lower_lr")]
    assert job.final_loss() < 0.05


def test_at_the_floor_it_halts_with_the_first_weights(tmp_path):
    job = Job(mlp, sgd(1000))
    before = job.bits()
    incident = halt_of(job, tmp_path, batches(60), {"min_lr_factor": 0.25})
    assert job.actions.count("lower_lr") == 2
    assert "undid the remedies" in incident.message
    assert_same_bits(job.bits(), before)


@pytest.mark.parametrize("optimizer", [sgd(0.5), adam_at(0.3)], ids=["sgd", "adam"])
def test_a_rough_start_that_settles_is_left_alone(tmp_path, optimizer):
    assert_untouched(lambda: Job(mlp, optimizer), tmp_path, batches(110))
