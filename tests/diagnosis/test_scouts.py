"""Precision and pruning that lose quality with no NaN."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from guard.config import PruningConfig
from guard.detectors import pruning
from guard.detectors.rounding import LOST_UPDATES, RoundingDetector
from tests.support.ranks import on_ranks
from tests.support.training import Job, assert_same_bits, batches, layers, mlp
from tests.support.unedited import exec_script


def fp16_job(gain, **options):
    def loss(model, batch):
        with torch.autocast("cpu", torch.float16):
            output = model(batch[0])
        return F.mse_loss(output.float(), batch[1]) * gain

    return Job(mlp, lambda weights: torch.optim.Adam(weights, 3e-3, eps=1e-14), loss, **options)


def bf16_job(rate):
    def loss(model, batch):
        return F.mse_loss(model(batch[0].bfloat16()).float(), batch[1])

    return Job(lambda: mlp().bfloat16(), lambda weights: torch.optim.Adam(weights, rate), loss)


def narrow_job():
    """Its first layer has few weights, and needs most of them."""

    def net():
        return layers(fc1=nn.Linear(6, 4), fc2=nn.Linear(4, 256), act=nn.ReLU(), fc3=nn.Linear(256, 1))

    return Job(net, lambda weights: torch.optim.Adam(weights, 3e-3))


def sparsity(model):
    return (
        torch.cat([(weight == 0).flatten() for weight in model.parameters() if weight.dim() > 1])
        .float()
        .mean()
    )


def test_gradients_that_underflow_end_as_in_a_run_that_had_bf16_all_along(tmp_path):
    job = fp16_job(2e-7)
    bits = job.guarded(tmp_path, batches(95))
    (incident,) = (each for each in job.incidents if each.kind == "damage")
    assert (incident.step, incident.kind, incident.actions) == (
        78,
        "damage",
        ("rollback", "change_precision"),
    )
    assert_same_bits(bits, fp16_job(2e-7).guarded(tmp_path / "bf16", batches(95), {"precision": "bf16"}))


def test_all_ranks_race_if_gradients_underflow(tmp_path):
    def scenario(rank):
        job = fp16_job(2e-7)
        job.guarded(tmp_path, batches(95, rank))
        return [action for action in job.actions if action == "change_precision"]

    assert on_ranks(2, scenario) == [["change_precision"]] * 2


@pytest.mark.parametrize(("gain", "scale"), [(1.0, None), (2e-7, 2.0**22)])
def test_fp16_that_is_in_range_or_scaled_keeps_its_bits(tmp_path, gain, scale):
    job = fp16_job(gain, scale=scale)
    assert_same_bits(job.guarded(tmp_path, batches(95)), fp16_job(gain, scale=scale).plain(batches(95)))
    assert job.incidents == []


@pytest.mark.parametrize("config", [{"search": True}, {"race_steps": 0}])
def test_with_no_race_an_underflow_is_a_warning_that_names_the_layer(tmp_path, config):
    job = fp16_job(2e-7)
    assert_same_bits(job.guarded(tmp_path, batches(95), config), fp16_job(2e-7).plain(batches(95)))
    (incident,) = (each for each in job.incidents if each.kind == "damage")
    assert incident.where in ("fc1", "fc2") and not incident.actions


@pytest.mark.parametrize(
    ("make", "steps"),
    [(lambda: fp16_job(2e-7), 140), (lambda: bf16_job(2e-4), 400)],
    ids=["underflow", "updates"],
)
def test_a_hand_written_loop_has_its_precision_raced_on_recordings(tmp_path, make, steps):
    def script():
        job = make()
        job.plain(batches(steps))
        return job.loss(job.model, batches(1, size=256)[0]).item()

    ended = exec_script(script, tmp_path, plain=True)
    assert ended.actions == ["rollback", "change_precision"]
    assert ended.result < 0.9 * ended.plain


def test_updates_that_round_away_get_master_weights(tmp_path):
    job = bf16_job(2e-4)
    job.guarded(tmp_path, batches(155))
    assert job.actions == ["rollback", "change_precision"]
    assert all(weight.dtype is torch.bfloat16 for weight in job.model.parameters())


class OwnMasters(torch.optim.SGD):
    """Loses no update, although most leave the bf16 weight as it was."""

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        for weight in group["params"]:
            master = self.state[weight].setdefault("master", weight.float())
            weight.copy_(master.sub_(weight.grad.float().sign(), alpha=group["lr"]))


def test_a_lost_race_leaves_the_fp32_state_of_an_optimizer_for_bf16_weights(tmp_path):
    def make():
        return Job(lambda: mlp().bfloat16(), lambda weights: OwnMasters(weights, 5e-5), bf16_job(0).loss)

    job = make()
    assert_same_bits(job.guarded(tmp_path, batches(155)), make().plain(batches(155)))
    assert [each.actions for each in job.incidents if each.kind == "damage"] == [()]


def test_bf16_weights_that_move_keep_their_bits(tmp_path):
    job = bf16_job(1e-2)
    assert_same_bits(job.guarded(tmp_path, batches(155)), bf16_job(1e-2).plain(batches(155)))
    assert job.actions == []


@pytest.mark.parametrize(
    ("rates", "share_of_first_loss", "expected"),
    [((1, 1), 0.9, LOST_UPDATES), ((1, 2), 0.9, None), ((1, 0.1), 0.9, None), ((1, 1), 0.01, None)],
    ids=["steady", "warm-up", "decayed", "converged"],
)
def test_still_weights_are_a_sign_only_at_the_full_rate_and_far_from_the_end(
    rates, share_of_first_loss, expected
):
    detector = RoundingDetector()
    for rate in rates:
        detector.note_rate(rate)
    signs = [detector.judge(step, share_of_first_loss, {}, {"fc": 0.9}) for step in (113, 137)]
    assert [sign and sign.name for sign in signs] == [None, expected]


@pytest.mark.parametrize(("begin", "end"), [(0, 10), (100, 140)], ids=["too soon", "too hard"])
def test_harmful_pruning_is_eased_and_ends_as_sparse(tmp_path, begin, end):
    schedule = {"final_sparsity": 0.9, "begin_step": begin, "end_step": end, "frequency": 10}
    job = narrow_job()
    job.guarded(tmp_path, batches(220), {"pruning": schedule})
    observed = narrow_job()
    observed.guarded(tmp_path / "observed", batches(220), {"pruning": schedule, "mode": "observe"})
    assert [(each.step, each.kind) for each in job.incidents if each.actions] == [(200, "damage")]
    assert job.actions == ["rollback", "adjust_pruning"]
    assert sparsity(job.model) >= 0.899
    assert job.final_loss() < 0.9 * observed.final_loss()


@pytest.mark.parametrize(("level", "expected"), [(1.1, None), (2.0, pruning.TOO_HARD)])
def test_pruning_is_a_sign_only_if_the_loss_stays_up(level, expected):
    schedule = PruningConfig(final_sparsity=0.9, begin_step=100, end_step=200)
    losses = [1.0] * 100 + [3.0] * 120 + [level] * 40
    sign = pruning.judge(schedule, pruning.judged_at(schedule), lambda start, end: losses[start:end])
    assert (sign and sign.name) == expected
