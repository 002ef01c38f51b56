"""Who holds a run's name, what a run inherits, and the restart budget."""

import pytest

from guard.coordinator import admission, core
from guard.records import Action, Command, Kind, Outcome, Overrides
from guard.runs.run_folder import RunRecord
from guard.wire import limits
from guard.wire.messages import (
    DecideRequest,
    LostWorker,
    OrderRequest,
    OrderState,
    SuperviseRequest,
    job_digest,
)
from guard.wire.methods import Fenced, NameTaken, OverLimit, Refused
from tests.support.coordinators import checkpoint, divergence, incident, pulse, step_report, worker


def decide(bench, who=None, fault=None):
    request = DecideRequest(worker=who or worker(), fault=fault or divergence(), overrides=Overrides())
    directive = bench.core.decide(request)
    bench.journal.commit()
    return directive


def lose(bench, attempt):
    loss = LostWorker(attempt=attempt, incident=incident(kind=Kind.WORKER_LOST))
    return bench.core.supervise(SuperviseRequest(job="job", attempt=attempt, losses=(loss,))).verdict


def test_the_journal_supplies_a_directive_that_the_mirror_missed(bench):
    bench.register(worker())
    directive = decide(bench)
    mirrored = incident(time=1.0)
    merged = bench.register(worker(attempt=1), record=RunRecord(run_id="id", incidents=(mirrored,))).record
    assert merged.overrides == directive.overrides
    assert {each.id for each in merged.incidents} == {mirrored.id, directive.id}


def test_the_mirror_wins_a_tie_and_a_job_under_way_always_wins(bench):
    bench.register(worker())
    mirror = RunRecord(run_id="id", overrides=decide(bench).overrides.replace(skipped=(7,)))
    assert bench.register(worker(), record=mirror).record.overrides.skipped == (7,)
    assert bench.register(worker(), training=True).record.overrides == Overrides()


def test_another_run_id_inherits_nothing(bench):
    bench.register(worker())
    decide(bench)
    bench.sync(worker(), outcome=Outcome.FINISHED)
    assert bench.register(worker(run_id="new", job="other")).record == RunRecord(run_id="new")


def test_a_second_job_is_refused_once_the_first_shows_life(bench):
    bench.register(worker())
    assert bench.register(worker(job="second")).holder == worker(run_id="", job=job_digest("job"))
    bench.wait(1, lambda _: bench.sync(worker()))
    with pytest.raises(NameTaken, match=r"already live.*host0"):
        bench.register(worker(job="second"), waited=1.0)


def test_a_silent_job_loses_the_name_and_is_fenced_off(bench):
    bench.register(worker())
    bench.wait(int(admission.LEASE_SECONDS))
    assert bench.register(worker(job="second"), waited=admission.LEASE_SECONDS).record
    bench.crash()
    for message in (
        bench.sync,
        lambda who: decide(bench, who),
        lambda who: bench.register(who, training=True),
    ):
        with pytest.raises(Fenced, match="taken over"):
            message(worker())


def test_a_launcher_holds_the_name_while_it_restarts_its_workers(bench):
    bench.register(worker())
    lose(bench, 0)
    assert bench.register(worker(job="second"), dead_job=job_digest("job")).holder
    bench.wait(1, lambda _: bench.core.supervise(SuperviseRequest(job="job", attempt=1)))
    with pytest.raises(NameTaken):
        bench.register(worker(job="second"), dead_job=job_digest("job"), waited=1.0)


def test_a_loss_is_dated_by_the_latest_heartbeat_of_any_rank(bench):
    leader, other = (worker(rank=rank, world_size=2) for rank in (0, 1))
    bench.register(leader)
    bench.sync(other, pulse=pulse(step=3))
    bench.wait(5, lambda second: bench.sync(leader, pulse=pulse(step=10 * second)))
    loss = LostWorker(attempt=0, incident=incident(kind=Kind.WORKER_LOST, rank=1))
    assert bench.core.supervise(SuperviseRequest(job="job", attempt=0, losses=(loss,))).verdict.step == 50


def test_an_earlier_attempt_is_fenced_off(bench):
    bench.register(worker())
    bench.register(worker(attempt=1))
    for message in (
        bench.register,
        lambda who: bench.sync(who, incidents=[incident()]),
        lambda who: decide(bench, who),
    ):
        with pytest.raises(Fenced, match="replaced by attempt 1"):
            message(worker())
    assert bench.incidents() == []


def test_a_stale_version_of_an_incident_does_not_replace_a_newer_one(bench):
    bench.register(worker())
    fault, warning = divergence(), incident()
    directive = decide(bench, fault=fault)
    bench.sync(
        worker(), incidents=[fault.incident, warning, warning.replace(count=3), warning.replace(count=2)]
    )
    assert bench.incidents() == [directive.incident, warning.replace(count=3)]


def test_only_a_newer_checkpoint_refills_the_restart_budget(bench):
    actions = []
    for attempt, saved in enumerate([10, 10, 20, 20, 20]):
        bench.register(worker(attempt=attempt), {"max_restarts": 2})
        reports = [checkpoint(saved), checkpoint(100 + attempt, "rejected")]
        bench.sync(worker(attempt=attempt), checkpoints=reports, steps=[step_report(100 + attempt)])
        assert lose(bench, attempt) == lose(bench, attempt)
        actions += lose(bench, attempt).actions
        bench.journal.commit()
        bench.crash()
    assert actions == [Action.RESTART] * 4 + [Action.HALT]
    assert "max_restarts: 2" in bench.incidents()[-1].message
    bench.core.supervise(SuperviseRequest(job="job", attempt=4, outcome=Outcome.FAILED))
    assert bench.core.state(bench.core.runs["gpt"]) == "halted"


def test_an_order_does_not_outlive_the_workers_it_was_meant_for(bench):
    bench.register(worker())
    request = OrderRequest(name="gpt", command=Command(verb="stop"))
    bench.core.order(request)
    bench.journal.commit()
    bench.crash()
    assert bench.sync(worker()).commands == (request.command,)
    bench.register(worker(attempt=1))
    assert bench.sync(worker(attempt=1)).commands == ()
    assert bench.core.order(request).state is OrderState.EXPIRED
    bench.sync(worker(attempt=1), outcome=Outcome.FINISHED)
    with pytest.raises(Refused, match="not live"):
        bench.core.order(OrderRequest(name="gpt", command=Command(verb="stop")))


def test_time_lost_to_a_rollback_is_counted_once(bench):
    bench.register(worker())
    first = [step_report(step, time=step + 1.0, seconds=1.0) for step in range(10)]
    again = [step_report(step, revision=1, time=step + 10.0, seconds=1.0) for step in range(6, 16)]
    bench.sync(worker(), steps=first)
    decide(bench, fault=divergence(10, time=11.0))
    for _ in range(2):
        bench.sync(worker(), steps=again)
    totals = bench.core.runs["gpt"].header.totals
    assert (totals.steps, totals.repeated_seconds, totals.recoveries, totals.recovery_seconds) == (
        20,
        4,
        1,
        5,
    )
    assert totals.useful_share == 16 / 25


@pytest.mark.parametrize(("step", "updates", "lost"), [(10, 7, 4), (6, 7, 4), (8, 7, 4), (12, 11, 0)])
def test_an_undone_step_is_lost_once_whether_or_not_it_is_trained_again(bench, step, updates, lost):
    bench.register(worker())
    bench.sync(worker(), steps=[step_report(each, seconds=1.0, updates=each + 1) for each in range(10)])
    later = [step_report(step + each, revision=1, seconds=1.0, updates=updates + each) for each in range(10)]
    bench.sync(worker(), steps=later)
    assert bench.core.runs["gpt"].header.totals.repeated_seconds == lost


def test_live_runs_are_limited_and_finished_ones_make_room(bench, monkeypatch):
    monkeypatch.setattr(limits, "LIVE_RUNS", 2)
    bench.register(worker(run="a"))
    bench.register(worker(run="b"))
    with pytest.raises(OverLimit, match="2 live runs"):
        bench.register(worker(run="c"))
    bench.sync(worker(run="a"), outcome=Outcome.FINISHED)
    bench.register(worker(run="c"))
    assert set(bench.core.runs) == {"b", "c"}


def test_a_finished_run_expires_but_stays_in_the_journal(bench):
    bench.register(worker())
    directive = decide(bench)
    bench.sync(worker(), outcome=Outcome.FINISHED)
    bench.journal.commit()
    bench.wait(int(core.EXPIRY_SECONDS) + 1)
    assert bench.core.runs == {}
    assert bench.register(worker(job="later")).record.overrides == directive.overrides


def test_thousands_of_ranks_are_asked_to_slow_down(bench):
    ranks = [worker(rank=rank, world_size=2000) for rank in range(2000)]
    bench.register(ranks[0])
    for who in ranks:
        bench.sync(who, pulse={"step": 0, "activity": "starting", "seconds": 0})
    bench.wait(1)
    assert (bench.sync(ranks[0]).pause, bench.sync(ranks[1]).pause) == (0, 4)
