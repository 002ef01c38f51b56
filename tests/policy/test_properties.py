"""Whatever faults come, in whatever order, the policy keeps its promises."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guard import policy
from guard.config import GuardConfig, PruningConfig
from guard.detectors.horizons import RECENT_STEPS
from guard.policy.causes import CAUSES
from guard.policy.remedies import experiments
from guard.records import Action, Evidence, Experiment, Fault, Incident, Kind, Overrides, Phase, Trial

EXPERIMENTS = [*Experiment, *experiments()]
TROUBLE = [
    Kind.NON_FINITE,
    Kind.STEP_ERROR,
    Kind.SCALE_COLLAPSE,
    Kind.GRADIENT_SPIKE,
    Kind.LOSS_SPIKE,
    Kind.DIVERGENCE,
    Kind.DEAD_RUN,
    Kind.MOMENT_OVERFLOW,
    Kind.REPLICA_MISMATCH,
]

configs = st.builds(
    GuardConfig,
    max_remedies=st.integers(0, 10),
    lr_factor=st.sampled_from([0.5, 0.1, 0.9]),
    min_lr_factor=st.sampled_from([1 / 64, 0.25, 1.0]),
    max_skip_share=st.sampled_from([0.1, 0.0, 0.02]),
    pruning=st.sampled_from([None, PruningConfig(initial_sparsity=0.2, final_sparsity=0.8, end_step=300)]),
)


@st.composite
def faults(draw):
    step = draw(st.integers(0, 30) | st.integers(0, 400))
    passes = draw(st.sets(st.sampled_from(EXPERIMENTS), max_size=2))
    trials = [Trial(experiment=each, passed=each in passes) for each in EXPERIMENTS]
    evidence = Evidence(
        onset=step - draw(st.just(0) | st.integers(0, step)),
        trials=tuple(trials),
        cause=draw(st.none() | st.sampled_from(list(CAUSES))),
        unstable=draw(st.booleans()),
        level=draw(st.sampled_from([1.0, 50.0, None])),
        grad_norm=draw(st.sampled_from([1.0, None])),
        parameters=("fc.weight",),
        pruned_at=draw(st.none() | st.integers(0, step)),
        earliest_restore=draw(st.just(0) | st.none() | st.integers(0, step)),
    )
    phase = draw(st.none() | st.sampled_from(Phase))
    incident = Incident(step=step, kind=draw(st.sampled_from(TROUBLE)), message="a fault", phase=phase)
    return Fault(incident=incident, evidence=evidence)


histories = st.lists(faults(), min_size=1, max_size=4).map(lambda some: some * 4)


def decisions(history, config):
    """Each fault, the overrides before it, and its directive, until the run halts."""
    overrides = Overrides()
    for fault in history:
        directive = policy.decide(fault, overrides, config)
        yield fault, overrides, directive
        overrides = directive.overrides
        if Action.HALT in directive.incident.actions:
            return


def moves_on(directive):
    return set(directive.incident.actions) <= {Action.SKIP}


@given(histories, configs)
@settings(max_examples=200)
def test_a_rollback_goes_to_before_the_onset_and_to_a_point_that_exists(history, config):
    for fault, _, directive in decisions(history, config):
        target = directive.rollback_to
        assert (target is not None) == (Action.ROLLBACK in directive.incident.actions)
        if target is not None:
            assert fault.evidence.earliest_restore <= target <= fault.evidence.onset


@given(histories, configs)
@settings(max_examples=200)
def test_the_settings_stay_within_their_limits(history, config):
    for _, _, directive in decisions(history, config):
        latest = directive.overrides.latest
        assert config.min_lr_factor * 0.999 <= latest.lr_factor <= 1
        if latest.pruning is not None:
            PruningConfig.model_validate(latest.pruning.model_dump())
            assert 0 < latest.pruning.final_sparsity <= config.pruning.final_sparsity


@given(st.lists(faults(), min_size=1, max_size=3), configs)
@settings(max_examples=200)
def test_a_run_that_gets_no_further_ends_within_its_budget(cycle, config):
    stuck = [directive for _, _, directive in decisions(cycle * 40, config) if not moves_on(directive)]
    tolerated = sum(remedy.tolerates for remedy in stuck[-1].overrides.remedies) if stuck else 0
    budgeted = [each for each in stuck if not set(each.incident.actions) & {Action.RETRY, Action.HALT}]
    assert len(budgeted) - tolerated <= config.max_remedies + len(cycle) - 1
    assert sum(each.incident.actions == (Action.RETRY,) for each in stuck) <= 3 * len(cycle)


@given(faults(), configs, st.integers(1, 12))
def test_skips_stay_within_their_share(fault, config, gap):
    def at(step):
        incident = fault.incident.replace(step=step, kind=Kind.NON_FINITE, phase=Phase.INPUT)
        trials = (Trial(experiment=Experiment.NEXT_BATCH, passed=True),)
        return Fault(incident=incident, evidence=fault.evidence.replace(onset=step, trials=trials))

    for _, _, directive in decisions(map(at, range(0, 600, gap)), config):
        recent = [
            step for step in directive.overrides.skipped if step > directive.incident.step - RECENT_STEPS
        ]
        assert len(recent) <= (config.max_skip_share and max(5, config.max_skip_share * RECENT_STEPS))


@given(histories, configs)
def test_a_decision_depends_on_its_arguments_alone_also_after_the_wire(history, config):
    for fault, before, directive in decisions(history, config):
        sent = [type(record).model_validate_json(record.model_dump_json()) for record in (fault, before)]
        assert policy.decide(*sent, config) == directive
        assert directive.id == fault.incident.id
        assert directive.overrides.remedies[: before.revision] == before.remedies


@given(histories, configs)
def test_agents_decide_alone_only_what_changes_no_setting(history, config):
    for fault, before, directive in decisions(history, config):
        local = policy.decide_locally(fault, before, config)
        is_small = directive.incident.actions in ((), (Action.SKIP,), (Action.RETRY,))
        assert local == (directive if is_small and directive.overrides.remedies == before.remedies else None)


@pytest.mark.parametrize(("mode", "allowed"), [("observe", set()), ("halt", {Action.ROLLBACK, Action.HALT})])
@given(history=histories)
@settings(max_examples=50)
def test_the_other_modes_repair_nothing(mode, allowed, history):
    for _, _, directive in decisions(history, GuardConfig(mode=mode)):
        assert set(directive.incident.actions) <= allowed
        assert directive.overrides.latest == Overrides().latest
