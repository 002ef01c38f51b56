"""In an unedited script, a race on recorded steps cures too high a rate, and leaves a sound run alone."""

import pytest
import torch
from torch import nn

from guard_agents.restore import memory_budget
from tests.support import damage
from tests.support.training import assert_same_bits
from tests.support.unedited import exec_script

pytestmark = pytest.mark.slow


def train(network, rate, clip=None, steps=250, decay_steps=2000, meddle=None):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, decay_steps) if decay_steps else None
    for batch in damage.labelled(steps):
        optimizer.zero_grad()
        damage.cross_entropy(model, batch).backward()
        if clip is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        if meddle is not None:
            meddle(model)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return [model.state_dict(), damage.held_out_loss(model), torch.get_rng_state()]


def test_a_dead_model_is_rolled_back_until_it_learns(tmp_path):
    ended = exec_script(lambda: train(damage.classifier, 2 * damage.DEADLY_RATE), tmp_path)
    assert "lower_lr" in ended.actions and ended.result[1] < 0.6


def test_dying_units_lose_a_race_on_recorded_steps(tmp_path):
    ended = exec_script(lambda: train(damage.classifier, 0.2, clip=1.0), tmp_path, plain=True)
    first = next(incident for incident in ended.incidents if incident.actions)
    assert first.kind == "damage" and "trial runs" in first.message and ended.result[1] < ended.plain[1]


def with_dropout_and_batch_norm():
    model = damage.classifier()
    return nn.Sequential(nn.BatchNorm1d(next(model.parameters()).shape[1]), nn.Dropout(0.1), model)


@pytest.mark.parametrize(
    ("network", "steps", "decay_steps"),
    [(damage.classifier, 120, 120), (damage.classifier, 70, None), (with_dropout_and_batch_norm, 120, None)],
)
def test_a_run_that_ends_soon_after_a_race_has_the_winners_weights(tmp_path, network, steps, decay_steps):
    ended = exec_script(lambda: train(network, 0.2, 1.0, steps, decay_steps), tmp_path, plain=True)
    (cure,) = [incident for incident in ended.incidents if incident.actions]
    assert "took the state of the best trial" in cure.message and "undertrained" not in ended.stderr
    assert ended.result[1] < ended.plain[1]


def hold_a_row_still(model):
    next(model.parameters()).grad[::2] = 0


def clamp_the_weights(model):
    for weight in model.parameters():
        weight.data.clamp_(-1, 1)


@pytest.mark.parametrize(
    ("meddle", "reason"),
    [(hold_a_row_still, "changes gradients"), (clamp_the_weights, "writes to the weights")],
)
def test_no_trial_replaces_a_model_whose_steps_it_cannot_imitate(tmp_path, meddle, reason):
    ended = exec_script(lambda: train(damage.classifier, 0.2, 1.0, 120, meddle=meddle), tmp_path, plain=True)
    assert any(reason in incident.message for incident in ended.incidents) and not ended.actions
    assert_same_bits(ended.result, ended.plain)


@pytest.mark.parametrize("config", [{}, {"race_steps": 0}])
def test_a_sign_in_a_healthy_run_changes_no_bit(tmp_path, config):
    ended = exec_script(lambda: train(damage.Fading, damage.SOUND_RATE), tmp_path, config=config, plain=True)
    (sign,) = [incident for incident in ended.incidents if incident.kind == "damage"]
    assert sign.where == "branch.act" and (sign.message in ended.stderr) == bool(config)
    assert_same_bits(ended.result, ended.plain)


def test_recordings_stay_within_the_memory_budget(tmp_path):
    def script():
        memory_budget.MEMORY.room = lambda: 50_000  # for the state, but not for 20 batches
        return train(damage.Fading, damage.SOUND_RATE)

    (sign,) = [incident for incident in exec_script(script, tmp_path).incidents if incident.kind == "damage"]
    assert "too large to keep" in sign.message
