"""The generator writes sound programs, runs them as a user would, and its oracles notice harm."""

import json
from itertools import pairwise

import pytest

from tests.generator import oracles
from tests.generator.choices import CHOICES
from tests.generator.outcome import Outcome
from tests.generator.program import Program
from tests.generator.runner import Form
from tests.generator.source import plain_source, ported_source
from tests.generator.trial import find_unsoundness

EVERY_OPTION = [f"{choice}={name}" for choice, options in CHOICES.items() for name in list(options)[1:]]


def test_seeds_reach_every_option_and_give_valid_python():
    programs = [Program.from_seed(seed) for seed in range(400)]
    assert {pick for program in programs for pick in str(program).split()} == set(EVERY_OPTION)
    for program in programs[:100]:
        assert Program.parse(str(program)) == program
        compile(plain_source(program), str(program), "exec")
        compile(ported_source(program), str(program), "exec")


def test_a_default_adds_nothing_so_any_option_can_be_dropped():
    for options in CHOICES.values():
        default = next(iter(options.values()))
        assert not any(value for name, value in vars(default).items() if name != "weight")


@pytest.mark.parametrize("line", ["model=none", "colour=red", "precision=scaler passes=closure"])
def test_a_line_that_is_no_program_is_refused(line):
    with pytest.raises(ValueError):
        Program.parse(line)


@pytest.mark.extra
@pytest.mark.slow
@pytest.mark.parametrize("choices", EVERY_OPTION)
def test_an_option_trains_and_its_port_is_the_same_training(choices, runner, tmp_path):
    assert find_unsoundness(Program.parse(choices), runner, tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices, form",
    [
        ("model=conv data=loader saving=last fault=nan_input", Form.EXEC),
        pytest.param("model=dropout precision=scaler average=module", Form.EXEC, marks=pytest.mark.extra),
        pytest.param("data=augmented saving=log fault=inf_target", Form.WATCH, marks=pytest.mark.extra),
    ],
)
def test_a_forked_run_equals_the_real_command(choices, form, runner, tmp_path):
    program = Program.parse(choices)
    real = runner.run(program, form, tmp_path, is_forked=False)
    forked = runner.run(program, form, tmp_path)
    assert real.code == forked.code == 0
    assert real.values
    assert list(oracles.same_run(real, forked)) == []
    assert real.actions == forked.actions
    assert bool(real.actions) == ("fault" in program.tags)


def outcome(folder, weights, *, action=None, wrote_after=None, rate=0.1, loss=1.0):
    """Make up the run of a plain script whose updates lead through `weights`, with an incident at step 0."""
    events = [{"event": "start"}]
    for step, (before, after) in enumerate(pairwise(weights)):
        events += [
            {"event": "begin", "name": "job", "step": step, "weights": before},
            {"event": "updating", "weights": before},
            {"event": "rate", "rate": rate},
            {"event": "updated", "weights": after},
            {"event": "end", "step": step, "loss": loss, "weights": after},
        ]
        if step == wrote_after:
            events.append({"event": "wrote", "weights": after})
    events.append({"event": "finish", "name": "job", "is_finite": True, "values": {"/w": str(weights[-1])}})
    folder.mkdir()
    (folder / "stdout").touch()
    (folder / "trace-0.jsonl").write_text("\n".join(map(json.dumps, events)))
    incident = {"run": "job", "step": 0, "kind": "divergence", "actions": [action], "message": ""}
    return Outcome(folder, is_port=False, code=0, files={}, incidents=[incident] if action else [])


def kinds(findings):
    return [finding.kind for finding in findings]


def test_a_skip_has_to_leave_the_weights(tmp_path):
    assert not kinds(oracles.skips_happened(outcome(tmp_path / "true", [1, 1, 2], action="skip")))
    assert kinds(oracles.skips_happened(outcome(tmp_path / "false", [1, 2, 3], action="skip")))


@pytest.mark.parametrize(
    "weights, wrote_after, expected",
    [
        ([1, 2, 3, 4, 2], None, []),
        ([1, 2, 3, 4, 3], 1, []),
        ([1, 2, 3, 4, 2], 1, ["a rollback crosses the script's write"]),
        ([1, 2, 3, 4, 5], None, ["a rollback did not happen"]),
    ],
)
def test_a_rollback_has_to_go_back_but_not_past_a_write(weights, wrote_after, expected, tmp_path):
    guarded = outcome(tmp_path / "run", weights, action="rollback", wrote_after=wrote_after)
    assert kinds(oracles.rollbacks_happened(guarded)) == expected


@pytest.mark.parametrize("rate, is_harm", [(0.05, False), (0.1, True)])
def test_a_rate_cut_has_to_reach_the_optimizer(rate, is_harm, tmp_path):
    plain = outcome(tmp_path / "plain", [1, 2, 3, 4])
    guarded = outcome(tmp_path / "guarded", [1, 2, 5, 6], action="lower_lr", rate=rate)
    assert bool(kinds(oracles.rate_cuts_happened(plain, guarded))) == is_harm


def test_other_bits_and_a_worse_loss_are_noticed(tmp_path):
    plain = outcome(tmp_path / "plain", [1, 2])
    guarded = outcome(tmp_path / "guarded", [1, 3], loss=2.0)
    assert kinds(oracles.same_run(plain, guarded)) == ["values differ"]
    assert kinds(oracles.is_no_worse(plain, guarded, plain)) == ["ends worse"]
    assert not kinds(oracles.is_no_worse(guarded, plain, plain))


def test_a_take_over_has_to_leave_what_is_the_same_at_both_rates(tmp_path):
    plain = outcome(tmp_path / "plain", [1, 2])
    guarded = outcome(tmp_path / "guarded", [1, 4])
    assert kinds(oracles.keeps_what_no_rate_changes(plain, outcome(tmp_path / "same", [1, 2]), guarded))
    assert not kinds(oracles.keeps_what_no_rate_changes(plain, outcome(tmp_path / "other", [1, 3]), guarded))


@pytest.mark.parametrize(
    "loss, expected", [(0.5, []), (1.0, ["ends worse than a tuned run"]), (2.0, ["takes over worse weights"])]
)
def test_a_winner_has_to_do_as_well_as_a_run_at_its_rate(loss, expected, tmp_path):
    plain = outcome(tmp_path / "plain", [1, 2], loss=1.0)
    tuned = outcome(tmp_path / "tuned", [1, 3], loss=0.5)
    guarded = outcome(tmp_path / "guarded", [1, 4], action="lower_lr", loss=loss)
    guarded.incidents[0]["message"] = "learning rate to 0.125 times. They took the state of the best trial"
    assert kinds(oracles.take_over_pays(plain, tuned, guarded))[:1] == expected


@pytest.mark.slow
def test_a_wearing_rate_leads_to_a_take_over(runner, tmp_path):
    (take_over,) = runner.run(Program.parse("fault=wearing_rate"), Form.EXEC, tmp_path).take_overs
    assert take_over.rate_factor < 1
