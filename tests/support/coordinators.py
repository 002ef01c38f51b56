"""Stand-ins for a job's ranks, and real coordinators for them to talk to."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

from guard.config import load_config
from guard.coordinator.core import Coordinator
from guard.coordinator.journal import Journal
from guard.records import (
    Activity,
    CheckpointReport,
    Evidence,
    Fault,
    Incident,
    Kind,
    Pulse,
    StepReport,
    Worker,
)
from guard.runs.run_folder import RunRecord
from guard.wire.messages import RegisterRequest, SyncRequest


def worker(**fields):
    usual = {"run": "gpt", "run_id": "id", "job": "job", "attempt": 0, "rank": 0, "world_size": 1}
    return Worker(**usual | {"host": f"host{fields.get('rank', 0)}", "pid": os.getpid()} | fields)


def pulse(step=1, activity=Activity.STEPPING, seconds=0.0, **fields):
    return Pulse(step=step, activity=activity, seconds=seconds, **fields)


def step_report(step, **fields):
    usual = {"revision": 0, "time": time.time(), "seconds": 0.1, "guard_seconds": 0.001, "loss": 1.0}
    return StepReport(step=step, **usual | fields)


def incident(step=1, kind=Kind.NON_FINITE, message="the loss is NaN", **fields):
    return Incident(step=step, kind=kind, message=message, **fields)


def checkpoint(step, state="verified", **fields):
    return CheckpointReport(**{"name": f"step-{step}", "step": step, "revision": 0, "state": state} | fields)


def divergence(step=100, **fields):
    found = incident(step, Kind.DIVERGENCE, "the loss diverged", **fields)
    return Fault(incident=found, evidence=Evidence(onset=max(0, step - 20), unstable=True, level=2.0))


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Bench:
    """The real coordinator and journal, called directly and on a clock that the test moves."""

    def __init__(self, dir):
        self.dir = dir
        self.now = 0.0
        self.start()

    def start(self):
        self.journal = Journal(self.dir)
        self.core = Coordinator(self.journal, monotonic=lambda: self.now)
        self.core.load_recent_runs()

    def crash(self):
        self.journal.close()
        self.start()

    def register(self, who, config=None, record=None, **fields):
        request = RegisterRequest(
            worker=who,
            config_json=load_config(config).model_dump_json(),
            record=record or RunRecord(run_id=who.run_id),
            **fields,
        )
        reply = self.core.register(request)
        self.journal.commit()
        return reply

    def sync(self, who, **fields):
        return self.core.sync(SyncRequest(worker=who, **fields))

    def wait(self, seconds, each_second=None):
        for second in range(1, seconds + 1):
            self.now += 1
            if each_second:
                each_second(second)
            self.core.tick()

    def incidents(self, name="gpt"):
        return list(self.core.runs[name].incidents.values())


class Served:
    """`guard serve` as a process, which can be killed and started again on the same port."""

    def __init__(self, dir, *flags, env=None, command=(sys.executable, "-m", "guard")):
        self.dir, self._flags, self._env, self._command = dir, flags, env or {}, command
        self.address, self.log = "127.0.0.1:0", ""
        self.start()

    def start(self):
        arguments = ["serve", "--dir", self.dir, "--listen", self.address, *self._flags]
        self.process = subprocess.Popen(
            [*self._command, *arguments], env=os.environ | self._env, stderr=subprocess.PIPE, text=True
        )
        for line in self.process.stderr:
            self.log += line
            if listening := re.search(r"listening on (\S+)", line):
                self.address = listening[1]
                return
        raise AssertionError(f"guard serve ended with {self.process.wait()}:\n{self.log}")

    def stop(self, how=signal.SIGKILL):
        if self.process.returncode is None:
            self.process.send_signal(how)
            self.log += self.process.stderr.read()
            self.process.stderr.close()
        return self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
