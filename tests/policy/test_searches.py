"""In a trial of a hyperparameter search, no fault changes a setting or ends the study."""

import pytest

from guard import policy
from guard.config import GuardConfig
from guard.records import Action, Evidence, Fault, Incident, Kind, Overrides, Phase, Settings, Update

SEARCH = GuardConfig(search=True)
OF_THE_MACHINES = (Kind.FAULTY_HOST, Kind.REPLICA_MISMATCH)


def fault_at(step, kind, phase=None, **evidence):
    incident = Incident(step=step, kind=kind, phase=phase, message="a fault")
    return Fault(incident=incident, evidence=Evidence(onset=step, level=1.0, grad_norm=1.0, **evidence))


@pytest.mark.parametrize("update", [None, *Update])
def test_no_series_of_faults_leads_to_more_than_a_skip(update):
    for kind in set(Kind) - {Kind.COMMAND, Kind.NEW_START, *OF_THE_MACHINES}:
        overrides = Overrides()
        for step in range(100, 130):
            directive = policy.decide(fault_at(step, kind, update=update), overrides, SEARCH)
            overrides = directive.overrides
            assert set(directive.incident.actions) <= {Action.SKIP}, kind
            assert directive.rollback_to is None and overrides.latest == Settings(), kind


@pytest.mark.parametrize(("phase", "is_let_go"), [(Phase.INPUT, False), (Phase.LOSS, True)])
def test_bad_batches_are_skipped_however_many_but_a_trial_that_fails_is_let_go(phase, is_let_go):
    overrides = Overrides()
    for step in range(100, 140):
        fault = fault_at(step, Kind.NON_FINITE, phase, update=Update.VETOED)
        overrides = policy.decide(fault, overrides, SEARCH).overrides
    assert policy.only_observes(overrides, SEARCH) == is_let_go
    assert (len(overrides.skipped) < 40) == is_let_go
