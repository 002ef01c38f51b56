"""The time that a rank reports for its steps, by which a straggler is named."""

from types import SimpleNamespace

import pytest
import torch

from guard.records import Activity
from guard_agents.comm.collectives import Collectives
from guard_agents.control import heartbeat
from guard_agents.control.heartbeat import Heartbeat


def reported(monkeypatch, steps):
    """Each step is the seconds in the loop's body, and those in the step function."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(monotonic=lambda: clock.now))
    beat = Heartbeat(Collectives(torch.device("cpu")), hang_timeout=300)
    for body, step in steps:
        beat.enter(Activity.USER_CODE)
        clock.now += body
        beat.enter(Activity.STEPPING)
        beat.reach_agreement(step)
    return beat.pulse().own_seconds


def test_a_rank_that_waits_for_anothers_loop_body_is_no_slower_than_that(monkeypatch):
    waiting = reported(monkeypatch, [(0.0, 0.11)] * 20)
    assert waiting == pytest.approx(reported(monkeypatch, [(0.1, 0.01)] * 20))


def test_one_long_evaluation_does_not_make_a_rank_slow(monkeypatch):
    assert reported(monkeypatch, [(0.0, 0.01)] * 20 + [(60.0, 0.01), (0.0, 0.01)]) == 0.01
