"""What the policy makes of a comparison with earlier weights, and of trials of lower rates."""

import math

import pytest

from guard import policy
from guard.config import GuardConfig
from guard.policy.blame import Blame, blame_for
from guard.policy.requests import next_lap, wants_comparison
from guard.records import Action, Command, Comparison, Evidence, Fault, Incident, Kind, Lap, Overrides
from guard.wire.codec import decode, encode

UPHILL = {"path": (1.0, 1.2, 1.5, 1.8)}


def rise(**evidence):
    incident = Incident(step=90, kind=Kind.DIVERGENCE, message="a rise")
    return Fault(
        incident=incident, evidence=Evidence(**{"onset": 60, "level": 1.0, "unstable": True, **evidence})
    )


def decided(fault, overrides=None, **config):
    return policy.decide(decode(Fault, encode(fault)), overrides or Overrides(), GuardConfig(**config))


@pytest.mark.parametrize(
    ("measured", "is_a_fault"),
    [
        ({"earlier": 1.0}, True),
        ({"earlier": 1.0, "present": math.inf}, True),
        ({"earlier": 1.9}, False),
        ({"earlier": math.inf}, False),
        ({"earlier": 1.0, "present": 1.0}, False),
        ({"earlier": 1.0, **UPHILL, "slopes": (-1, -1, -1, -1)}, False),
        ({"earlier": 1.0, **UPHILL, "slopes": (-1, -1, 1, 1)}, True),
        ({"earlier": 1.0, "path": (1.0, 0.9, 1.2, 1.6), "slopes": (-1, -1, -1, -1)}, False),
        ({"earlier": 1.0, "path": (1.0, 0.9, 0.8, 0.7), "slopes": (-1, -1, -1, -1)}, True),
        ({"earlier": 1.0, "path": (1.0, 4.0, 3.0, 2.5), "slopes": (-1, -1, -1, -1)}, True),
        ({"earlier": 1.0, "path": (1.0, 1.98, 2.01, 1.99), "slopes": (-9, -0.01, -0.1, -0.01)}, True),
        ({"earlier": 3.0, "all_earlier": 1.0}, False),
        ({"earlier": 3.0, "all_earlier": 1e-4}, True),
    ],
)
def test_only_weights_that_got_worse_are_a_fault(measured, is_a_fault):
    fault = rise(comparison=Comparison(**{"step": 60, "logged": 2.0, "present": 2.0, **measured}))
    assert decided(fault).incident.actions == (("rollback", "lower_lr") if is_a_fault else ())
    assert (Action.HALT in decided(fault, mode="halt").incident.actions) == is_a_fault
    assert "the weights of step 60" in decided(fault, mode="halt").incident.message


def test_weights_that_an_explosion_has_left_at_chance_are_a_fault():
    found = Comparison(step=200, logged=90.0, present=1.6, earlier=0.34)
    assert blame_for(found, rise=258.0) is Blame.WEIGHTS


@pytest.mark.parametrize("kind", [Kind.DIVERGENCE, Kind.METRIC_COLLAPSE])
@pytest.mark.parametrize("mode", ["repair", "halt"])
def test_a_rise_that_no_experiment_has_judged_is_only_a_warning(kind, mode):
    fault, config = rise(unstable=False), {"mode": mode, "monitor": {"metric": "reward", "goal": "max"}}
    fault = fault.replace(incident=fault.incident.replace(kind=kind))
    arguments = fault, Overrides(), GuardConfig(**config)
    assert wants_comparison(*arguments) and next_lap(*arguments) is None
    assert decided(fault, **config).incident.actions == ()


def test_no_experiment_is_made_for_a_mere_warning():
    arguments = rise(), Overrides(), GuardConfig(on_loss_rise="warn")
    assert not wants_comparison(*arguments) and next_lap(*arguments) is None


def test_an_observed_rise_is_compared_but_no_rate_is_tried():
    arguments = rise(), Overrides(), GuardConfig(mode="observe")
    assert wants_comparison(*arguments) and next_lap(*arguments) is None


@pytest.mark.parametrize(
    ("ends", "tried", "kept"),
    [
        ([0.9, 0.89], 2, 1 / 2),
        ([None, 1.1, 0.8, 0.9], 4, 1 / 8),
        ([3.0, 3.0, 3.1, 1.0, 0.99], 5, 1 / 16),
        ([None] * 6, 6, 1 / 2),
        (["dead_units", 0.9], 2, 1 / 8),
        (["dead_units"] * 3, 3, 1 / 64),
    ],
)
def test_trials_go_on_until_a_cut_gains_nothing_and_the_highest_good_rate_is_kept(ends, tried, kept):
    trials = ()
    while request := next_lap(rise(laps=trials), Overrides(), GuardConfig()):
        assert (request.start, request.end) == (50, 190)
        loss = ends[len(trials)]
        ending = {"last_loss": None, "sign": loss} if isinstance(loss, str) else {"last_loss": loss}
        trials += (Lap(entry=request.entry, end=190, steps=140, first_loss=1.0, **ending),)
    directive = decided(rise(laps=trials))
    assert (len(trials), directive.overrides.latest.lr_factor, directive.rollback_to) == (tried, kept, 50)


def test_an_action_that_would_change_nothing_is_never_listed():
    fault, overrides, listed = (
        rise(level=None, grad_norm=1.0, inert=("lower_lr", "reset_optimizer")),
        None,
        [],
    )
    for _ in range(2):
        directive = decided(fault, overrides)
        overrides, listed = directive.overrides, [*listed, *directive.incident.actions]
    assert listed == ["rollback", "clip_gradients", "rollback", "halt"]
    assert not decided(fault.replace(command=Command(verb="set", lr_factor=0.5))).incident.actions


def test_clipping_that_the_first_release_listed_as_a_reset_stays_in_force():
    stored = """{"remedies": [{"kind": "gradient_spike", "actions": ["rollback", "reset_optimizer"],
        "seen_at": 85, "onset": 85, "from_step": 70, "settings": {"clip_norm": 5.0}}]}"""
    directive = decided(rise(grad_norm=2.0), Overrides.model_validate_json(stored))
    assert directive.incident.actions == ("rollback", "lower_lr")
    assert directive.overrides.latest.clip_norm == 5
