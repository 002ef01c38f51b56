"""The budget of failover's work, on a clock that the test moves."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from guard_agents.failover import time_share
from guard_agents.failover.time_share import TimeShare

STEP_SECONDS = 0.5


def steps_that_fit(monkeypatch, cost_at, steps):
    """Return the steps before which the work was thought to fit, and the seconds that it took in all."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time_share, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(time_share, "_clock", lambda: clock.now)
    share = TimeShare(0.01)
    fitting = []
    for step in range(steps):
        if share.covers(STEP_SECONDS):
            fitting.append(step)
        if step in fitting or share.is_worth_timing:
            with share.timing():
                clock.now += cost_at(step)
        clock.now += STEP_SECONDS
        share.count_step()
    return fitting, clock.now - steps * STEP_SECONDS


@pytest.mark.parametrize(("slow", "seconds"), [(range(4), 0.05), (range(2), 20), (range(30, 45), 0.05)])
def test_work_that_was_slow_for_a_while_is_soon_done_on_each_step_again(monkeypatch, slow, seconds):
    fitting, _ = steps_that_fit(monkeypatch, lambda step: seconds if step in slow else 0.001, 80)
    assert set(range(slow.stop + 12, 80)) <= set(fitting)


def test_work_that_stays_slow_keeps_to_about_its_share(monkeypatch):
    fitting, seconds = steps_that_fit(monkeypatch, lambda step: 0.05, 1000)
    assert len(fitting) <= 2
    assert seconds < 0.011 * 1000 * STEP_SECONDS


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/thread-self/schedstat").exists(), reason="needs Linux's statistics")
def test_waiting_for_a_busy_cpu_is_no_cost():
    cpus = os.sched_getaffinity(0)
    share = TimeShare(1)
    os.sched_setaffinity(0, {min(cpus)})
    spin = "import time\nprint(flush=True)\nwhile time.process_time() < 10: pass"
    try:
        with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as rival:
            rival.stdout.readline()
            began = time.monotonic()
            with share.timing():
                until = time.thread_time() + 0.2
                while time.thread_time() < until:
                    pass
            elapsed = time.monotonic() - began
            rival.kill()
    finally:
        os.sched_setaffinity(0, cpus)
    assert share.covers(0.75 * elapsed)
    assert not share.covers(0.01 * elapsed)
