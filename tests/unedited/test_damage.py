"""In an unedited script, a race on recorded steps cures too high a rate, and leaves a sound run alone."""

import copy
import itertools
from functools import partial
from pathlib import Path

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


def test_a_training_that_is_left_open_does_not_blind_the_next(tmp_path):
    def script():
        earlier = damage.classifier()
        optimizer = torch.optim.Adam(earlier.parameters(), 1e-3)
        for batch in damage.labelled(2):  # the layers are read in the step that comes next
            optimizer.zero_grad()
            damage.cross_entropy(earlier, batch).backward()
            optimizer.step()
        return train(damage.classifier, 0.2, clip=1.0)

    assert "are dead" in exec_script(script, tmp_path).stderr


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
    counts = [value for key, value in ended.result[0].items() if key.endswith("num_batches_tracked")]
    assert all(count == steps for count in counts)


class ModelAndAverage(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.average = copy.deepcopy(model).requires_grad_(False)
        self.register_buffer("updates", torch.tensor(0))

    @torch.no_grad()
    def update(self, _):
        self.updates += 1
        for mine, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mine.lerp_(weight, 0.05)


def test_a_wrapper_that_averages_the_model_does_not_stop_the_race(tmp_path):
    def script():
        wrapper = ModelAndAverage(damage.classifier())
        loss = train(lambda: wrapper.model, 0.2, 1.0, 120, 120, meddle=wrapper.update)[1]
        return loss, damage.held_out_loss(wrapper.average), int(wrapper.updates)

    ended = exec_script(script, tmp_path, plain=True)
    loss, loss_of_average, updates = ended.result
    assert "lower_lr" in ended.actions and "ModelAndAverage" not in ended.stderr
    assert loss < ended.plain[0] and loss_of_average < ended.plain[1] and updates == 120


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


def test_a_step_through_a_closure_is_raced_too(tmp_path):
    def script():
        model = damage.classifier()
        optimizer = torch.optim.Adam(model.parameters(), 0.2)

        def closure(batch):
            optimizer.zero_grad()
            damage.cross_entropy(model, batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

        for batch in damage.labelled(120):
            optimizer.step(partial(closure, batch))

    assert "took the state of the best trial" in exec_script(script, tmp_path).stderr


def freeze_the_first_layer(model):
    model[2].fc1.requires_grad_(False)
    return model[2].fc1.weight


def freeze_the_statistics(model):
    model[0].eval()
    return model[0].running_var


@pytest.mark.parametrize("freeze", [freeze_the_first_layer, freeze_the_statistics])
def test_no_cure_moves_what_the_script_has_frozen(tmp_path, freeze):
    def script():
        steps = itertools.count()
        frozen = []

        def meddle(model):
            if (step := next(steps)) >= 45:
                tensor = freeze(model)
                frozen.extend([tensor.clone()] if step > 45 else [])

        train(with_dropout_and_batch_norm, 0.2, 1.0, 160, meddle=meddle)
        return frozen[0], frozen[-1]

    assert_same_bits(*exec_script(script, tmp_path).result)


def test_a_dead_model_is_reported_although_no_rollback_can_cross_a_freeze(tmp_path):
    steps = itertools.count()

    def meddle(model):
        model.head.bias.requires_grad_(next(steps) < 10)

    ended = exec_script(lambda: train(damage.classifier, 2 * damage.DEADLY_RATE, meddle=meddle), tmp_path)
    assert any("are dead" in incident.message for incident in ended.incidents)


class WithRareTokens(nn.Module):
    """Token 0 comes in one step in 25."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(2, damage.FEATURES)
        self.classifier = damage.classifier()
        self.calls = 0

    def forward(self, rows):
        self.calls += 1
        return self.classifier(rows + 0.1 * self.tokens(torch.tensor(min(self.calls % 25, 1))))


def test_a_winner_has_not_trained_the_rare_rows_that_the_script_masks(tmp_path):
    def script():
        rows = []

        def meddle(model):
            model.tokens.weight.grad[0] = 0
            rows.append(model.tokens.weight[0].detach().clone())

        train(WithRareTokens, 0.2, 1.0, 160, meddle=meddle)
        return rows[0], rows[-1]

    ended = exec_script(script, tmp_path)
    assert "lower_lr" in ended.actions
    assert_same_bits(*ended.result)


def resumable(until):
    model = damage.classifier()
    optimizer = torch.optim.Adam(model.parameters(), 0.2)
    first = 0
    if Path("last.pt").exists():
        weights, moments, first = torch.load("last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step, batch in list(enumerate(damage.labelled(until)))[first:]:
        optimizer.zero_grad()
        damage.cross_entropy(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step == 40:
            torch.save([model.state_dict(), optimizer.state_dict(), step + 1], "last.pt")
    return model.state_dict()


def test_a_resume_from_the_weights_that_lost_a_race_goes_on_as_without_the_guard(tmp_path):
    first = exec_script(lambda: resumable(120), tmp_path)
    assert "lower_lr" in first.actions and "Do not resume" in first.stderr and "is safe" not in first.stderr
    second = exec_script(lambda: resumable(70), tmp_path, plain=True)
    assert "found to be damaged" in second.stderr
    assert_same_bits(second.result, second.plain)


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


def train_with_a_jump(jump_at):
    model = damage.Fading()
    optimizer = torch.optim.Adam(model.parameters(), damage.SOUND_RATE)
    for step, batch in enumerate(damage.labelled(250)):
        optimizer.param_groups[0]["lr"] = damage.SOUND_RATE * (1 if step < jump_at else 300)
        optimizer.zero_grad()
        damage.cross_entropy(model, batch).backward()
        optimizer.step()
    return damage.held_out_loss(model)


@pytest.mark.parametrize("jump_at", [40, 48, 53], ids=["in a blow-up", "after a jump", "in the cool-down"])
def test_a_blow_up_is_answered_before_a_sign_that_falls_due(tmp_path, jump_at):
    ended = exec_script(lambda: train_with_a_jump(jump_at), tmp_path)
    first = ended.incidents[0]
    assert first.kind == "divergence" and first.actions == ("rollback", "lower_lr"), ended.stderr
    assert ended.actions == ["rollback", "lower_lr"] and ended.result < 0.5


def test_units_that_die_in_a_linear_range_test_start_no_race(tmp_path):
    def script():
        model = damage.classifier()
        optimizer = torch.optim.Adam(model.parameters())
        start = copy.deepcopy(model.state_dict())
        for step, batch in enumerate(damage.labelled(250)):
            if step == 150:
                model.load_state_dict(start)
                optimizer.state.clear()
            optimizer.param_groups[0]["lr"] = (step + 1) / 150 if step < 150 else damage.SOUND_RATE
            optimizer.zero_grad()
            damage.cross_entropy(model, batch).backward()
            optimizer.step()
        return model.state_dict()

    ended = exec_script(script, tmp_path, plain=True)
    assert not ended.actions, ended.stderr
    assert_same_bits(ended.result, ended.plain)


@pytest.mark.parametrize(("warm_up", "kind"), [(250, "damage"), (600, "divergence")])
def test_a_model_that_dies_early_in_a_linear_warm_up_is_rolled_back_after_the_wait(tmp_path, warm_up, kind):
    def script():
        model = damage.classifier()
        optimizer = torch.optim.Adam(model.parameters())
        for step, batch in enumerate(damage.labelled(2 * warm_up + 150)[:330]):
            optimizer.param_groups[0]["lr"] = 3 * min((step + 1) / warm_up, 1)
            optimizer.zero_grad()
            damage.cross_entropy(model, batch).backward()
            optimizer.step()

    ended = exec_script(script, tmp_path)
    cures = [(incident.kind, incident.actions) for incident in ended.incidents if incident.actions]
    assert cures == [(kind, ("rollback", "lower_lr"))], ended.stderr
