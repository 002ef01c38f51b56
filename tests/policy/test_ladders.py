"""The order in which remedies are tried on a fault that keeps coming back."""

import itertools

import pytest

from guard import policy
from guard.config import GuardConfig, PruningConfig
from guard.policy import race_rules
from guard.policy.requests import next_lap
from guard.records import (
    Action,
    Evidence,
    Experiment,
    Fault,
    Incident,
    Kind,
    Lap,
    Overrides,
    Settings,
    Trial,
    Update,
)


def fault(kind, step, passes=(), **evidence):
    trials = tuple(Trial(experiment=experiment, passed=True) for experiment in passes)
    evidence.setdefault("unstable", kind is Kind.DIVERGENCE)  # a rise that needs no comparison
    return Fault(
        incident=Incident(step=step, kind=kind, message="a fault"),
        evidence=Evidence(**{"onset": step, "trials": trials, **evidence}),
    )


def ladder(faults, **config):
    overrides, directives = Overrides(), []
    for each in faults:
        directives.append(policy.decide(each, overrides, GuardConfig(**config)))
        overrides = directives[-1].overrides
        if Action.HALT in directives[-1].incident.actions:
            break
    return directives


def remedies(directives):
    return [
        "+".join(action for action in each.incident.actions if action != "rollback") for each in directives
    ]


def test_the_rate_is_halved_to_its_floor_and_a_halt_undoes_it_all():
    rises = (fault(Kind.DIVERGENCE, 90, onset=60, level=10.0**n, grad_norm=2.0) for n in range(20))
    directives = ladder(rises, min_lr_factor=0.125)
    assert remedies(directives) == [
        "lower_lr",
        "lower_lr+clip_gradients",
        "lower_lr",
        "reset_optimizer",
        "halt",
    ]
    assert [each.rollback_to for each in directives[:3]] == [50, 40, 20]
    assert directives[3].overrides.latest == Settings(lr_factor=0.125, clip_norm=10)
    assert directives[4].overrides.latest == Settings()


def test_a_rise_that_no_remedy_moves_is_put_down_to_the_data():
    directives = ladder([fault(Kind.DIVERGENCE, 90, onset=60, level=1.0)] * 3)
    assert remedies(directives) == ["lower_lr", "lower_lr", ""]
    assert directives[-1].overrides.latest == Settings()
    assert directives[-1].overrides.tolerates(Kind.DIVERGENCE, 60)


def test_progress_refills_the_budget():
    def rises(gap):
        return [fault(Kind.DIVERGENCE, step, onset=step - 20) for step in range(50, 50 + 3 * gap, gap)]

    assert remedies(ladder(rises(30), max_remedies=2))[-1] == "halt"
    assert remedies(ladder(rises(150), max_remedies=2)) == ["lower_lr"] * 3


def test_pruning_is_slowed_and_the_rate_lowered_before_sparsity_is_given_up():
    schedule = PruningConfig(final_sparsity=0.9, end_step=100, frequency=10)
    directives = ladder([fault(Kind.DIVERGENCE, 120, onset=60, pruned_at=70)] * 5, pruning=schedule)
    assert remedies(directives) == ["adjust_pruning"] * 2 + ["lower_lr"] + ["adjust_pruning"] * 2
    schedules = [each.overrides.latest.pruning for each in directives]
    assert [(each.end_step, each.frequency) for each in schedules[:2]] == [(200, 10), (400, 20)]
    assert [each.final_sparsity for each in schedules] == [0.9, 0.9, 0.9, 0.8, 0.7]
    assert [each.overrides.latest.lr_factor for each in directives] == [1, 1, 0.5, 1, 1]


def test_two_skips_and_then_the_cure_with_the_skips_given_back():
    passes = (Experiment.NEXT_BATCH, "bf16")
    directives = ladder(fault(Kind.NON_FINITE, step, passes) for step in (30, 40, 50))
    assert remedies(directives) == ["skip", "skip", "change_precision"]
    assert (directives[-1].rollback_to, directives[-1].overrides.skipped) == (30, ())


def test_a_rough_start_earns_two_more_cuts_and_never_a_halt():
    blow_up = fault(Kind.DIVERGENCE, 4, onset=0, grad_norm=1e8)
    rough = fault(Kind.LOSS_SPIKE, 10, onset=0, cause="rough_start")
    assert remedies(ladder([rough, blow_up, blow_up, rough, rough, rough])) == ["", *["lower_lr"] * 4, ""]
    assert remedies(ladder([blow_up, rough], max_remedies=1)) == ["lower_lr", ""]
    assert remedies(ladder([blow_up, rough], min_lr_factor=0.5)) == ["lower_lr", ""]


@pytest.mark.parametrize(("share_of_first_loss", "is_halted"), [(0.95, True), (0.4, False)])
def test_dead_units_end_only_a_run_that_has_learnt_nothing(share_of_first_loss, is_halted):
    dead = fault(Kind.DAMAGE, 40, onset=0, cause="dead_model", unstable=True, level=share_of_first_loss)
    assert any(Action.HALT in each.incident.actions for each in ladder([dead] * 6)) == is_halted


@pytest.mark.parametrize(
    ("second_loss", "factor"), [(0.9, 0.125), (1.005, 0.125), (1.02, 0.354), (None, 0.354)]
)
def test_after_a_win_the_next_lower_rate_is_tried_and_takes_a_tie(second_loss, factor):
    def raced(*losses):
        entries = [f"at {share} of the rate, with a warm-up" for share in (0.354, 0.125)]
        entries.insert(1, race_rules.CONTROL)
        laps = tuple(
            Lap(entry=entry, end=60, steps=72, first_loss=2.0, last_loss=loss)
            for entry, loss in zip(entries, losses, strict=False)
        )
        return fault(Kind.DAMAGE, 60, onset=0, cause="hard_attention", laps=laps, race_allowance=100)

    def wanted(*losses):
        return next_lap(raced(*losses), Overrides(), GuardConfig())

    assert wanted(1.5, 1.5) is None
    assert wanted(1.0, 1.5).entry.startswith("at 0.125") and wanted(1.0, 1.5, second_loss) is None
    (directive,) = ladder([raced(1.0, 1.5, second_loss)])
    assert directive.overrides.latest.lr_factor == pytest.approx(factor, abs=1e-3)


@pytest.mark.parametrize(("loss", "remedy"), [(0.858, ""), (0.7, "lower_lr")])
def test_a_lower_rate_has_to_beat_a_dead_model_clearly(loss, remedy):
    laps = tuple(
        Lap(entry=entry, end=60, steps=72, first_loss=1.0, last_loss=last)
        for entry, last in [("at 0.354 of the rate, with a warm-up", loss), (race_rules.CONTROL, 0.906)]
    )
    sign = fault(Kind.DAMAGE, 60, onset=0, cause="dead_model", laps=laps, race_allowance=100)
    assert remedies(ladder([sign])) == [remedy]


def test_only_a_run_that_has_failed_gets_further_cuts_with_no_race():
    blow_up = fault(Kind.DIVERGENCE, 4, onset=0, grad_norm=1e8)
    sign = fault(Kind.DAMAGE, 60, onset=0, cause="dead_units")
    rough = fault(Kind.LOSS_SPIKE, 70, onset=0, cause="rough_start")
    laps = tuple(
        Lap(entry=entry, end=60, steps=72, first_loss=2.0, last_loss=loss)
        for entry, loss in [("at 0.354 of the rate, with a warm-up", 0.5), (race_rules.CONTROL, 1.5)]
    )
    raced = fault(Kind.DAMAGE, 60, onset=0, cause="dead_units", laps=laps, race_allowance=500)
    assert remedies(ladder([blow_up, sign])) == ["lower_lr", "lower_lr"]
    assert remedies(ladder([raced, sign, rough])) == ["lower_lr", "", ""]


@pytest.mark.parametrize(
    ("losses", "factor"),
    [([1.0, 1.2], 0.354), ([1.0, 0.995], 0.354), ([1.0, 0.8, 0.9], 0.125), ([1.5, 1.5, 0.7, 0.9], 0.0442)],
)
def test_a_race_on_recorded_steps_goes_on_while_a_lower_rate_does_clearly_better(losses, factor):
    entries = [f"at {0.5 ** (1.5 * notch):.3g} of the rate, with a warm-up" for notch in range(1, 5)]
    laps = tuple(
        Lap(entry=entry, end=60, steps=72, first_loss=2.0, last_loss=loss)
        for entry, loss in [(race_rules.CONTROL, 1.5), *zip(entries, losses, strict=False)]
    )
    raced = fault(
        Kind.DAMAGE, 60, onset=0, cause="dead_units", laps=laps, race_allowance=900, update=Update.APPLIED
    )
    (directive,) = ladder([raced])
    assert directive.overrides.latest.lr_factor == pytest.approx(factor, rel=0.01)


@pytest.mark.parametrize(("supervised", "wrapped", "asked"), list(itertools.product([False, True], repeat=3)))
def test_workers_are_restarted_only_where_that_is_needed_and_possible(supervised, wrapped, asked):
    overflow = fault(Kind.NON_FINITE, 0, ["bf16"], supervised=supervised, wrapped_half_weights=wrapped)
    (directive,) = ladder([overflow], restart_for=["precision"] if asked else [])
    assert (Action.RESTART in directive.incident.actions) == (supervised and (wrapped or asked))
