"""A cut of the learning rate ends with its cause, and a range test of the rate is no fault."""

import copy
import re
import sys
import types

import pytest
import torch

from guard.coordinator.history import load_history
from guard.runs.run_folder import RunFolder
from guard_agents.adapters import torch_lr_finder
from guard_agents.engine import run_summary
from tests.support.training import assert_same_bits, batches, mlp, mse
from tests.support.unedited import exec_script

pytestmark = pytest.mark.slow


def train(model, optimizer, rates):
    for rate, batch in zip(rates, batches(len(rates), size=64), strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()


def two_stages(first, second, *, resets=True):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    start = copy.deepcopy(model.state_dict())
    train(model, optimizer, first)
    if resets:
        model.load_state_dict(start)
        optimizer.state.clear()
    train(model, optimizer, second)
    return model.state_dict()


def remedies(folder):
    return RunFolder(folder / "runs", "job").read_record().overrides.remedies


JUMP = [0.01] * 150 + [0.5] * 100


@pytest.mark.parametrize(("rate", "factor"), [(0.1, 0.1), (0.003, 1.0)])
def test_a_cut_shrinks_as_much_as_the_rate_of_a_new_start_is_lower(tmp_path, rate, factor):
    exec_script(lambda: two_stages(JUMP, [rate] * 20), tmp_path)
    cut, lift = remedies(tmp_path)
    assert (cut.rate, cut.settings.lr_factor) == pytest.approx((0.5, 0.02))
    assert (lift.kind, lift.from_step) == ("quiet_stretch", 253)
    assert lift.settings.lr_factor == pytest.approx(factor)


@pytest.mark.parametrize(
    ("rates", "resets"), [([0.1] * 20, False), ([0.05 * min(step + 1, 10) for step in range(20)], True)]
)
def test_a_step_of_the_schedule_and_a_warm_up_to_the_old_rate_keep_the_cut(tmp_path, rates, resets):
    exec_script(lambda: two_stages(JUMP, rates, resets=resets), tmp_path)
    assert [remedy.actions for remedy in remedies(tmp_path)] == [("rollback", "lower_lr")]


@pytest.mark.parametrize("saved_at", [100, 250])
def test_a_resume_with_the_schedule_mended_ends_the_cut(tmp_path, saved_at):
    def script(rates, resumes):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        if resumes:
            saved = torch.load("saved.pt")
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        else:
            train(model, optimizer, rates[:saved_at])
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "saved.pt")
        train(model, optimizer, rates[saved_at:])

    exec_script(lambda: script([*JUMP, 0.5], resumes=False), tmp_path)
    assert remedies(tmp_path)[-1].settings.lr_factor < 1
    exec_script(lambda: script([0.01] * 270, resumes=True), tmp_path)
    assert remedies(tmp_path)[-1].settings.lr_factor == pytest.approx(1)


RAMP = [0.01 * 250 ** (step / 299) for step in range(300)]


def test_a_narrow_geometric_range_test_is_left_alone(tmp_path):
    ended = exec_script(lambda: two_stages(RAMP, [0.003] * 20), tmp_path, plain=True)
    assert ended.actions == [], ended.stderr
    assert_same_bits(ended.result, ended.plain)


def test_a_geometric_warm_up_to_too_high_a_rate_is_cured_at_its_end(tmp_path):
    exec_script(lambda: two_stages(RAMP, RAMP[-1:] * 40, resets=False), tmp_path)
    cut = remedies(tmp_path)[0]
    assert cut.actions == ("rollback", "lower_lr")
    assert cut.onset < len(RAMP) <= cut.seen_at


def test_a_linear_range_test_of_the_library_is_left_alone_and_the_training_after_it_is_not(tmp_path):
    class LRFinder:
        def range_test(self, model, optimizer):
            train(model, optimizer, [0.01 * (step + 1) for step in range(300)])

    def script():
        library = sys.modules["torch_lr_finder"] = types.ModuleType("torch_lr_finder")
        library.LRFinder = LRFinder
        torch_lr_finder.install(library)
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        start = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        LRFinder().range_test(model, optimizer)
        model.load_state_dict(start[0])
        optimizer.load_state_dict(start[1])
        train(model, optimizer, JUMP)

    exec_script(script, tmp_path)
    (cut,) = remedies(tmp_path)
    assert cut.rate == pytest.approx(0.5) and 150 < cut.seen_at < 250


def linear_ramp(steps):
    return [1e-4 + 2.0 * step / steps for step in range(steps)]


@pytest.mark.parametrize("steps", [100, 300])
def test_a_linear_range_test_of_the_scripts_own_is_left_alone(tmp_path, steps):
    ended = exec_script(lambda: two_stages(linear_ramp(steps), [0.003] * 50), tmp_path, plain=True)
    assert ended.actions == [], ended.stderr
    assert_same_bits(ended.result, ended.plain)


@pytest.mark.parametrize(("steps", "answered_by"), [(150, 160), (600, 350)])
def test_a_linear_warm_up_to_too_high_a_rate_is_cured_once_it_is_no_range_test(tmp_path, steps, answered_by):
    exec_script(lambda: two_stages(linear_ramp(steps), [2.0] * 40, resets=False), tmp_path)
    cut = remedies(tmp_path)[0]
    assert cut.actions == ("rollback", "lower_lr") and cut.seen_at < answered_by


def test_a_run_that_ends_in_a_ramp_is_told_of_the_rise_that_was_held(tmp_path):
    def script():
        run_summary.QUIET_SECONDS = 0
        two_stages(linear_ramp(250), [], resets=False)

    ended = exec_script(script, tmp_path)
    assert not ended.actions and "the loss has been high since" in ended.stderr


def blow_up_and_write(write, rate_after):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    start = copy.deepcopy(model.state_dict())
    train(model, optimizer, JUMP[:162])
    write(model, start)
    train(model, optimizer, [rate_after] * 100)


def test_a_write_amid_a_blow_up_does_not_hide_it(tmp_path):
    def recalibrate(model, _):
        list(model.parameters())[-1].data.add_(10)

    ended = exec_script(lambda: blow_up_and_write(recalibrate, 0.5), tmp_path)
    rise = next(incident for incident in ended.incidents if incident.kind == "divergence")
    assert "raised the learning rate" in rise.message, ended.stderr
    assert all(remedy.from_step >= 162 for remedy in remedies(tmp_path))


def test_a_script_that_starts_anew_after_its_blow_up_hears_nothing_of_it(tmp_path):
    ended = exec_script(lambda: blow_up_and_write(torch.nn.Module.load_state_dict, 0.001), tmp_path)
    assert not ended.incidents, ended.stderr


def test_steps_that_were_undone_are_no_useful_time(tmp_path):
    ended = exec_script(lambda: two_stages(JUMP, [], resets=False), tmp_path)
    undone = int(re.search(r"(\d+) steps of training undone", ended.stderr)[1])
    totals = load_history(tmp_path / "runs", "job").totals
    assert totals.repeated_seconds > 0 and totals.useful_share < 1 - undone / len(JUMP) / 2
