import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.errors import ConfigError, Halted, Preempted, RestartRequested
from guard.launch.endings import Ending, How, ending_of_exception, ending_of_status, origin
from guard.records import Incident, Kind

PEER_GONE = "[../third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4321"


def raised_from(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "how"),
    [
        (Halted(Incident(step=3, kind=Kind.NON_FINITE, message="no remedy")), How.HALTED),
        (RestartRequested(75, "new precision"), How.RESTART_REQUESTED),
        (Preempted(143, "saved"), How.PREEMPTED),
        (ConfigError("unknown key"), How.MISUSED),
        (SystemExit(), How.FINISHED),
        (SystemExit(0), How.FINISHED),
        (SystemExit(75), How.FAILED),
        (SystemExit("no data"), How.FAILED),
        (ValueError("bad shape"), How.FAILED),
        (ConnectionResetError("Connection reset by peer"), How.FAILED),
        (RuntimeError("the database said: Connection refused"), How.FAILED),
        (RuntimeError(PEER_GONE), How.DISCONNECTED),
        (raised_from(ValueError("step failed"), RuntimeError(PEER_GONE)), How.DISCONNECTED),
    ],
)
def test_exceptions_are_told_apart(error, how):
    assert ending_of_exception(0, error).how is how


@pytest.mark.parametrize(
    ("status", "how"),
    [(0, How.FINISHED), (1, How.FAILED), (2, How.MISUSED), (143, How.LOST), (-signal.SIGSEGV, How.LOST)],
)
def test_exit_statuses_are_told_apart(status, how):
    assert ending_of_status(0, status).how is how


@given(st.sampled_from([How.FAILED, How.LOST, How.HALTED, How.MISUSED]), st.permutations(range(4)))
def test_the_origin_is_found_whatever_came_first(how, times):
    endings = [
        Ending(rank=rank, how=how if rank == 2 else How.DISCONNECTED, time=times[rank]) for rank in range(4)
    ]
    assert origin(endings).rank == 2


def test_a_rank_that_finishes_while_others_wait_for_it_is_the_users_error():
    ending = origin([Ending(rank=0, how=How.DISCONNECTED), Ending(rank=1, how=How.FINISHED)])
    assert ending.how is How.FAILED
    assert "rank 1" in ending.reason
