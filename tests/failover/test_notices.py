"""The run says when failover is off, and when a copy does not reach the neighbour."""

import logging
import time

import pytest

from guard.launch.node_service import NodeService
from guard.launch.supervision import seconds_to_save
from guard.records.base import new_id
from guard.runs.copies import Label, Moment
from guard_agents.failover import notice
from guard_agents.failover.model_copy import Block
from guard_agents.failover.node_store import NodeStore
from guard_agents.failover.notice import Notice
from guard_agents.failover.store import Role
from tests.support.nodes import Nodes
from tests.support.ranks import on_ranks
from tests.support.training import Job, batches

LABEL = Label(Moment(1, 0, 1, "start", "run", 2), 0, "own 0", "rank-0")


def test_a_condition_is_told_once_it_has_lasted_and_once_for_each_reason(caplog, monkeypatch):
    gap = Notice("off: %s", "on", waits=True)
    for reason in ("memory", None):
        gap.update(reason)
    monkeypatch.setattr(notice, "PATIENCE_SECONDS", 0)
    for reason in ("time", "time", None, "time", None, "memory"):
        gap.update(reason)
    assert caplog.messages == ["off: time", "on", "off: memory"]


@pytest.fixture
def node():
    name = f"test/{new_id()}"
    service = NodeService(name, "a")
    store = NodeStore(name, 0, "runs/job")
    yield service, store
    store.close()


@pytest.mark.parametrize("kind", ["small", "model"])
def test_a_rank_learns_that_its_neighbour_refuses_copies_and_that_it_takes_them_again(node, kind):
    service, store = node
    neighbour = NodeService(f"test/{new_id()}", "b")

    def refuse(*_):
        raise OSError("no room")

    def send_until(condition):
        while not condition():
            if kind == "small":
                store.hand_over(LABEL, b"")
            elif not store.is_securing:
                store.secure(LABEL._replace(has_model=True), b"", Block(8))
            time.sleep(0.01)

    service.route({"b": refuse}, "b", {})
    send_until(lambda: store.trouble)
    assert "no room" in store.trouble
    service.route({"b": neighbour.call}, "b", {})
    send_until(lambda: store.trouble is None and neighbour.call("labels"))


def test_the_time_for_a_save_follows_the_size_that_the_ranks_report(node):
    service, store = node
    store.assume(Role(state_bytes=30 * 10**9))
    while not service.largest_state():
        time.sleep(0.01)
    assert seconds_to_save(service.largest_state()) == 11 * seconds_to_save(0)


def warnings_of_a_run(rank, folder, config):
    notice.PATIENCE_SECONDS = 0
    said = []
    logging.getLogger("guard").addFilter(lambda record: not said.append(record.getMessage()))
    Job().guarded(folder, batches(12, rank), config, lambda _: time.sleep(0.02))
    return [text for text in said if "failover is off" in text]


@pytest.mark.slow
def test_a_launch_that_has_no_failover_says_so_once_unless_the_user_switched_it_off(tmp_path):
    def both(rank):
        unasked = warnings_of_a_run(rank, tmp_path / "1", {"failover.enabled": False})
        return len(unasked), len(warnings_of_a_run(rank, tmp_path / "2", {}))

    assert on_ranks(2, both) == [(0, 1), (0, 0)]


@pytest.mark.slow
@pytest.mark.parametrize(("share", "count"), [(1e-9, 1), (1, 0)])
def test_a_rank_with_no_time_for_handovers_and_no_copies_says_so(tmp_path, share, count):
    config = {"snapshot.memory": 0, "failover.time_share": share}
    assert list(map(len, Nodes("aa").start(warnings_of_a_run, tmp_path, config))) == [count, count]
