import pytest
from rich.console import Console

from guard.cli.run_tables import runs_view
from guard.coordinator.admission import check_incident
from guard.coordinator.status import status
from guard.records import Action, Activity, Kind, Motion, Outcome, Wait
from guard.text.messages import parse
from guard.wire.messages import RelayedHeartbeat, RunQuery, SuperviseRequest
from guard.wire.methods import Malformed
from tests.support.coordinators import incident, pulse, worker

TIMEOUT = 20
FETCHING, STEPPING, AGREEING = Activity.FETCHING, Activity.STEPPING, Activity.AGREEING


class Job:
    def __init__(self, bench, world_size, supervised=True):
        self.bench = bench
        self.ranks = [worker(rank=n, world_size=world_size, supervised=supervised) for n in range(world_size)]
        bench.register(self.ranks[0], {"hang_timeout": TIMEOUT})
        self.hold(1, *[{}] * world_size)

    def hold(self, seconds, *places, already=0):
        """Each rank stays at its place, or is silent for None. A place may be a function of the second."""

        def beat(second):
            for who, place in zip(self.ranks, places, strict=True):
                if place is not None:
                    fields = place(second) if callable(place) else place
                    self.bench.sync(who, pulse=pulse(**{"step": 5, "seconds": already + second} | fields))
            if self.ranks[0].supervised:
                self.verdict = self.bench.core.supervise(SuperviseRequest(job="job", attempt=0)).verdict

        self.bench.wait(seconds, beat)


def training(second, **fields):
    return {"step": 5 + second, "steps_done": 5 * second, "seconds": 0.1} | fields


@pytest.mark.parametrize(
    ("culprit", "waiter", "words"),
    [
        ({"activity": FETCHING}, {"collectives": 1}, "stuck in its data loader"),
        ({"activity": STEPPING}, {"activity": AGREEING}, "stuck in the step"),
        ({"collectives": 8}, {"collectives": 9}, "stuck in the step"),
        ({"collectives": 9, "device_behind": True}, {"collectives": 9}, "stuck in the step"),
        ({"activity": STEPPING}, {"step": 6}, "stuck in the step"),
        ({"activity": STEPPING}, {"activity": Activity.SAVING, "collectives": 1}, "stuck in the step"),
        ({"wait": Wait.LOADER}, {"collectives": 1}, "stuck in its data loader"),
        ({"motion": Motion.IDLE, "still_seconds": TIMEOUT}, {"collectives": 1}, "has been at one line"),
        (None, {"activity": STEPPING}, "no heartbeat"),
        (None, {"activity": AGREEING}, "no heartbeat"),
    ],
)
def test_the_hung_rank_is_blamed_and_not_those_that_wait(bench, culprit, waiter, words):
    job = Job(bench, 3)
    culprit = culprit and culprit | {"stack": 'File "data.py", line 7'}
    job.hold(TIMEOUT - 2, waiter, culprit, waiter)
    assert job.verdict is None
    job.hold(4, waiter, culprit, waiter, already=TIMEOUT - 2)
    found = job.verdict
    assert (found.kind, found.rank, found.host, found.actions) == (Kind.HANG, 1, "host1", (Action.RESTART,))
    assert words in found.message and (culprit is None or "data.py" in found.message)
    assert bench.incidents() == [found]


def test_a_silent_rank_is_reported_at_the_step_where_the_others_wait_and_no_cause_is_claimed(bench):
    job = Job(bench, 2)
    job.hold(TIMEOUT + 2, {"step": 40}, None)
    lines = parse(job.verdict.message).lines
    assert (job.verdict.step, job.verdict.rank) == (40, 1)
    assert "last heard at step 5" in lines["Evidence"] and lines["Likely cause"].startswith("Unknown")


def test_a_slow_save_is_called_a_save_and_ends_no_job(bench):
    job = Job(bench, 2)
    job.hold(TIMEOUT + 2, {"wait": Wait.SAVE, "motion": Motion.IDLE}, {"collectives": 1})
    (found,) = bench.incidents()
    assert (job.verdict, found.rank, found.host) == (None, 0, None)
    assert "may be hung: rank 0 on host0 has been saving a checkpoint" in found.message


def carried(who, **fields):
    return (RelayedHeartbeat(worker=who, pulse=pulse(**fields)),)


def test_a_rank_that_falls_silent_with_its_carrier_is_not_blamed(bench):
    job = Job(bench, 3)
    bench.sync(job.ranks[1], relayed=carried(job.ranks[2]))
    job.hold(2, {}, {}, None)
    job.hold(TIMEOUT + 2, {}, None, None)
    assert job.verdict.rank == 1 and "state is unknown: 2." in job.verdict.message


def test_a_frozen_rank_is_blamed_while_its_carrier_beats(bench):
    job = Job(bench, 3)
    bench.sync(job.ranks[1], relayed=carried(job.ranks[2]))
    job.hold(TIMEOUT + 2, {}, {}, None)
    assert job.verdict.rank == 2


def test_late_news_of_a_step_does_not_clear_a_frozen_carrier(bench):
    job = Job(bench, 3)
    job.hold(12, {}, None, None)
    job.hold(TIMEOUT - 10, {}, None, {"steps_done": 1}, already=12)
    assert job.verdict.rank == 1


@pytest.mark.parametrize("other", [{"attempt": 1}, {"job": "other"}, {"run": "b"}, {"rank": 0}, {"rank": 3}])
def test_a_rank_carries_only_the_heartbeats_of_its_own_attempt(bench, other):
    job = Job(bench, 3)
    with pytest.raises(Malformed, match="relay"):
        bench.sync(job.ranks[1], relayed=carried(job.ranks[2].replace(**other)))


@pytest.mark.parametrize(("motion", "blamed"), [(Motion.IDLE, 1), (Motion.WORKING, None)])
def test_a_silent_rank_is_blamed_if_the_other_waits_for_it_in_the_loops_body(bench, motion, blamed):
    job = Job(bench, 2)
    job.hold(TIMEOUT + 2, {"activity": Activity.USER_CODE, "wait": Wait.COLLECTIVE, "motion": motion}, None)
    assert (job.verdict and job.verdict.rank) == blamed


def test_a_lone_frozen_rank_is_blamed_even_in_user_code(bench):
    job = Job(bench, 1)
    job.hold(1, {"activity": Activity.USER_CODE})
    job.hold(TIMEOUT + 1, None)
    assert job.verdict.rank == 0


def test_when_all_are_stuck_alike_no_one_rank_is_blamed(bench):
    job = Job(bench, 2)
    job.hold(TIMEOUT + 2, {}, {})
    assert job.verdict.kind is Kind.HANG and job.verdict.rank is None


@pytest.mark.parametrize(
    "busy",
    [
        {"activity": Activity.USER_CODE},
        {"compiling": True},
        {"debugging": True},
        {"activity": Activity.SAVING},
    ],
)
def test_waiting_for_a_busy_rank_is_no_hang(bench, busy):
    job = Job(bench, 2)
    job.hold(10 * TIMEOUT, busy, {"step": 6, "collectives": 1})
    job.hold(3, {"step": 6, "activity": FETCHING}, {"step": 6, "collectives": 1, "seconds": 10 * TIMEOUT})
    assert bench.incidents() == []


def test_the_time_spent_compiling_does_not_count_afterwards(bench):
    job = Job(bench, 1)
    job.hold(5 * TIMEOUT, {"compiling": True})
    job.hold(TIMEOUT - 1, {}, already=5 * TIMEOUT)
    assert job.verdict is None
    job.hold(3, {}, already=6 * TIMEOUT)
    assert job.verdict.kind is Kind.HANG


def test_a_rank_that_is_cut_off_while_training_goes_on_is_not_hung(bench):
    Job(bench, 2).hold(10 * TIMEOUT, training, None)
    assert bench.incidents() == []


@pytest.mark.parametrize(("activity", "blamed"), [(FETCHING, 0), (STEPPING, None), (AGREEING, None)])
def test_a_rank_that_was_cut_off_before_a_hang_is_not_blamed_for_it(bench, activity, blamed):
    job = Job(bench, 2)
    job.hold(TIMEOUT, training, None)
    job.hold(TIMEOUT + 3, {"step": 99, "activity": activity}, None)
    assert (job.verdict.kind, job.verdict.rank) == (Kind.HANG, blamed)


@pytest.mark.parametrize("busy", [{"activity": FETCHING, "seconds": 0.1}, {"activity": Activity.RECOVERING}])
def test_long_work_that_gets_on_counts_against_no_rank_that_waited_for_it(bench, busy):
    job = Job(bench, 2)
    job.hold(5 * TIMEOUT, busy, {"collectives": 1})
    job.hold(1, {"activity": AGREEING, "collectives": 1}, {"collectives": 1}, already=5 * TIMEOUT)
    assert bench.incidents() == []


def test_ranks_that_wait_for_one_that_has_left_are_not_hung(bench):
    job = Job(bench, 2)
    bench.sync(job.ranks[1], outcome=Outcome.FAILED)
    job.hold(3 * TIMEOUT, {}, None)
    assert bench.incidents() == []


@pytest.mark.parametrize("outage", ["paused", "killed"])
def test_nobody_is_blamed_for_the_coordinators_own_gap(bench, outage):
    job = Job(bench, 2)
    bench.now += 100 * TIMEOUT
    if outage == "killed":
        bench.crash()
    job.hold(2, None, None)
    job.hold(3, {}, {"activity": AGREEING}, already=100 * TIMEOUT)
    assert bench.incidents() == []


def test_a_rank_that_froze_during_an_outage_is_found_after_it(bench):
    job = Job(bench, 2)
    bench.crash()
    job.hold(TIMEOUT + 2, {"activity": AGREEING}, None)
    assert job.verdict.rank == 1


def test_without_a_launcher_each_hang_is_one_warning(bench):
    job = Job(bench, 2, supervised=False)
    for _ in range(2):
        job.hold(3 * TIMEOUT, {"activity": AGREEING}, {})
        job.hold(3, training, training)
    assert [(each.kind, each.rank, each.actions) for each in bench.incidents()] == [(Kind.HANG, 1, ())] * 2
    assert bench.sync(job.ranks[0]).notices == tuple(bench.incidents())


def waiting(line, wait, motion=Motion.IDLE, **fields):
    place = {"site": f"train.py:{line}", "wait": wait, "motion": motion} | fields
    return lambda second: place | {"still_seconds": second}


@pytest.mark.parametrize("activity", [STEPPING, Activity.USER_CODE])
@pytest.mark.parametrize(
    "others",
    [waiting(20, Wait.BACKWARD), waiting(20, Wait.WRAPPER), waiting(20, None, Motion.ON_DEVICE)],
    ids=["backward", "forward", "reading the loss"],
)
def test_a_deadlock_is_told_by_line_and_counts_against_no_host(bench, activity, others):
    job = Job(bench, 5)
    alone = waiting(30, Wait.COLLECTIVE, activity=activity)
    job.hold(TIMEOUT + 2, others, others, others, alone, others)
    assert (job.verdict.kind, job.verdict.rank, job.verdict.host) == (Kind.HANG, None, None)
    assert "rank 3 at train.py:30" in job.verdict.message
    assert "ranks 0-2, 4 at train.py:20" in job.verdict.message


def test_a_rank_that_sleeps_in_the_loops_body_is_no_deadlock(bench):
    job = Job(bench, 2)
    uploading = waiting(9, None, activity=Activity.USER_CODE)
    job.hold(5 * TIMEOUT, uploading, waiting(30, Wait.COLLECTIVE, activity=Activity.USER_CODE))
    assert bench.incidents() == []


@pytest.mark.parametrize("behind", [None, 1])
def test_ranks_that_all_wait_for_their_gpus_in_the_guards_check_hang(bench, behind):
    job = Job(bench, 2)
    ranks = [
        waiting(7, Wait.DEVICE, Motion.ON_DEVICE, activity=AGREEING, device_behind=rank == behind)
        for rank in range(2)
    ]
    job.hold(TIMEOUT + 2, *ranks)
    assert (job.verdict.kind, job.verdict.rank) == (Kind.HANG, behind)


@pytest.mark.parametrize(
    "slow", [waiting(9, None, Motion.SPINNING), waiting(9, Wait.SAVE)], ids=["spin", "save"]
)
def test_a_rank_that_may_be_at_work_is_told_and_never_ended(bench, slow):
    job = Job(bench, 2)
    job.hold(5 * TIMEOUT, slow, waiting(20, Wait.BACKWARD, collectives=1))
    [told] = bench.incidents()
    assert job.verdict is None and (told.kind, told.rank, told.host, told.actions) == (Kind.HANG, 0, None, ())


def test_a_hang_is_shown_for_as_long_as_it_stands(bench):
    def shown():
        console = Console(width=200, record=True)
        console.print(runs_view(status(bench.core, RunQuery(name="gpt")).runs))
        return console.export_text()

    job = Job(bench, 2, supervised=False)
    job.hold(TIMEOUT + 2, waiting(20, Wait.BACKWARD), waiting(30, Wait.COLLECTIVE))
    replies = [bench.sync(rank) for rank in job.ranks]
    assert [reply.hang for reply in replies] == bench.incidents() * 2
    assert [reply.announces_hang for reply in replies] == [True, False]
    assert "hanging" in shown() and "train.py:30" in shown()
    job.hold(3, training, training)
    assert bench.sync(job.ranks[0]).hang is None and "hanging" not in shown()


def test_the_next_rank_prints_the_hang_of_a_frozen_rank_0(bench):
    job = Job(bench, 3, supervised=False)
    job.hold(TIMEOUT + 2, None, {}, {})
    assert [bench.sync(rank).announces_hang for rank in job.ranks[1:]] == [True, False]


def test_the_message_of_many_ranks_at_different_lines_can_be_sent(bench):
    job = Job(bench, 200)
    places = [waiting("9" * 900 + str(rank % 50), Wait.COLLECTIVE, stack="x" * 8000) for rank in range(200)]
    job.hold(TIMEOUT + 2, *places)
    check_incident(job.verdict)


def test_no_restart_is_recorded_when_the_launcher_is_gone_too(bench):
    Job(bench, 2)
    bench.wait(3 * TIMEOUT)
    assert bench.incidents() == [] and bench.core.state(bench.core.runs["gpt"]) == "lost"


@pytest.mark.parametrize(
    ("own_seconds", "warned"),
    [
        (lambda second: 0.3, True),
        (lambda second: 0.12, False),
        (lambda second: 0.3 if second % 4 else 0.1, False),
    ],
    ids=["steady", "slight", "now and then"],
)
def test_a_steady_straggler_is_warned_of_once(bench, own_seconds, warned):
    Job(bench, 2).hold(
        60,
        lambda second: training(second, own_seconds=0.1),
        lambda second: training(second, own_seconds=own_seconds(second)),
    )
    assert [(each.kind, each.rank) for each in bench.incidents()] == [(Kind.STRAGGLER, 1)] * warned


def test_a_host_that_keeps_producing_faults_is_named_once(bench):
    job = Job(bench, 2)
    retries = [incident(step, host="host1", actions=(Action.RETRY,)) for step in range(5)]
    skips = [incident(step, host="host0", actions=(Action.SKIP,)) for step in range(5)]
    bench.sync(job.ranks[0], incidents=[*skips, *retries[:2], *retries[:2]])
    assert bench.core.supervise(SuperviseRequest(job="job", attempt=0)).faulty_hosts == ()
    bench.sync(job.ranks[0], incidents=retries)
    assert [each.host for each in bench.incidents() if each.kind is Kind.FAULTY_HOST] == ["host1"]
    bench.journal.commit()
    bench.crash()
    assert bench.core.supervise(SuperviseRequest(job="job", attempt=0)).faulty_hosts == ("host1",)
