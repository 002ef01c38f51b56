from hypothesis import given
from hypothesis import strategies as st

from guard.records import CheckpointReport, CheckpointState
from guard_agents.checkpoints.retention import expired

HEALTHY, VERIFIED = CheckpointState.HEALTHY, CheckpointState.VERIFIED


def report(step, state):
    return CheckpointReport(name=str(step), step=step, revision=0, state=state)


@given(st.lists(st.sampled_from([s for s in CheckpointState if s != "deleted"])), st.integers(1, 4))
def test_the_newest_healthy_ones_stay_and_the_rest_is_bounded(states, keep):
    reports = [report(step, state) for step, state in enumerate(states)]
    kept = [each for each in reports if each not in expired(reports, keep)]
    healthy = [each for each in reports if each.state is HEALTHY]
    usable = [each for each in reports if each.state in (HEALTHY, VERIFIED)]
    assert [each for each in kept if each.state is HEALTHY] == healthy[-keep:]
    assert all(each in kept for each in usable[-1:] + ([] if healthy else usable[:1]))
    assert len(kept) <= keep + 5
    assert expired(kept, keep) == []


def test_saving_every_step_still_lets_checkpoints_finish_their_probation():
    reports = []
    for step in range(500):
        reports = [each.replace(state=HEALTHY) if step - each.step >= 100 else each for each in reports]
        reports.append(report(step, VERIFIED))
        reports = [each for each in reports if each not in expired(reports, keep=2)]
    assert max(each.step for each in reports if each.state is HEALTHY) >= 300
