import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.endings import Halted, Preempted, RestartRequested
from guard.errors import ConfigError, RaisedElsewhere
from guard.launch.exits import ExitKind, WorkerExit, exit_of_exception, exit_of_status, root_cause
from guard.records import Incident, Kind
from guard.runs.assignment import ASSIGNMENT_VARIABLE, Assignment

PEER_GONE = "[../third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4321"


def raised_from(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (Halted(Incident(step=3, kind=Kind.NON_FINITE, message="no remedy")), ExitKind.HALTED),
        (RestartRequested(75, "new precision"), ExitKind.RESTART_REQUESTED),
        (Preempted(143, "saved"), ExitKind.PREEMPTED),
        (ConfigError("unknown key"), ExitKind.USAGE_ERROR),
        (SystemExit(), ExitKind.FINISHED),
        (SystemExit(0), ExitKind.FINISHED),
        (SystemExit(75), ExitKind.FAILED),
        (SystemExit("no data"), ExitKind.FAILED),
        (ValueError("bad shape"), ExitKind.FAILED),
        (ConnectionResetError("Connection reset by peer"), ExitKind.FAILED),
        (RuntimeError("the database said: Connection refused"), ExitKind.FAILED),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), ExitKind.LIBRARY_FAILED),
        (RuntimeError(PEER_GONE), ExitKind.DISCONNECTED),
        (raised_from(ValueError("step failed"), RuntimeError(PEER_GONE)), ExitKind.DISCONNECTED),
    ],
)
def test_exceptions_are_told_apart(error, kind):
    assert exit_of_exception(0, error).kind is kind


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (0, ExitKind.FINISHED),
        (1, ExitKind.FAILED),
        (2, ExitKind.USAGE_ERROR),
        (143, ExitKind.LOST),
        (-signal.SIGSEGV, ExitKind.LOST),
    ],
)
def test_exit_statuses_are_told_apart(status, kind):
    assert exit_of_status(0, status).kind is kind


@given(
    st.sampled_from([ExitKind.FAILED, ExitKind.LOST, ExitKind.HALTED, ExitKind.USAGE_ERROR]),
    st.permutations(range(4)),
)
def test_the_root_cause_is_found_whatever_came_first(kind, times):
    exits = [
        WorkerExit(rank=rank, kind=kind if rank == 2 else ExitKind.DISCONNECTED, time=times[rank])
        for rank in range(4)
    ]
    assert root_cause(exits).rank == 2


@pytest.mark.parametrize(
    ("cause", "echo"),
    [
        (ExitKind.DEVICE_FAILED, ExitKind.FAILED),
        (ExitKind.FAILED, ExitKind.LINK_FAILED),
        (ExitKind.LOST, ExitKind.LINK_FAILED),
        (ExitKind.LOST, ExitKind.TIMED_OUT),
        (ExitKind.LINK_FAILED, ExitKind.DISCONNECTED),
    ],
)
def test_the_echo_on_another_rank_is_not_blamed_although_it_came_first(cause, echo):
    assert (
        root_cause([WorkerExit(rank=0, kind=echo, time=1), WorkerExit(rank=1, kind=cause, time=2)]).rank == 1
    )


@pytest.mark.parametrize(("gpus", "kind"), [(1, ExitKind.DEVICE_FAILED), (0, ExitKind.FAILED)])
def test_a_missing_gpu_is_the_hosts_fault_only_if_the_worker_was_given_one(monkeypatch, gpus, kind):
    monkeypatch.setenv(
        ASSIGNMENT_VARIABLE, Assignment(default_name="a", job="j", gpus=gpus).model_dump_json()
    )
    assert exit_of_exception(0, RuntimeError("No CUDA GPUs are available")).kind is kind


def test_a_rank_that_finishes_while_others_wait_for_it_is_the_users_error():
    ended = root_cause(
        [WorkerExit(rank=0, kind=ExitKind.DISCONNECTED), WorkerExit(rank=1, kind=ExitKind.FINISHED)]
    )
    assert ended.kind is ExitKind.FAILED
    assert "rank 1" in ended.reason


def test_the_rank_that_raised_is_the_cause_though_another_ends_first():
    echo = exit_of_exception(0, RaisedElsewhere("on rank 1, the step raised KeyError"))
    assert root_cause([echo, exit_of_exception(1, KeyError())]).rank == 1
