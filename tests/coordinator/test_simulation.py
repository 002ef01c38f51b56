"""The real coordinator, journal, outbox and policy under seeded schedules of faults, duplicates and crashes.

Only the training is a model: a position, and whether the weights have been spoilt since some step.
"""

import contextlib
import os
import random
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from guard import policy
from guard.config import GuardConfig
from guard.errors import CoordinatorUnavailable
from guard.records import Action, Command, Evidence, Experiment, Fault, Kind, Trial
from guard.runs.run_folder import RunRecord
from guard.wire.messages import (
    DecideRequest,
    Decision,
    LostWorker,
    OrderRequest,
    RegisterRequest,
    RunQuery,
    SuperviseRequest,
)
from guard.wire.methods import Refused
from guard.wire.outbox import Outbox
from tests.support.coordinators import Bench, checkpoint, incident, worker

STEPS, SAVE_EVERY, DETECTION_LAG = 300, 20, 25
CONFIG = GuardConfig()


class Network:
    """Loses, repeats and delays messages, and kills the coordinator before or after it commits."""

    def __init__(self, bench, rng):
        self.bench, self.rng = bench, rng
        self.down_for = 0
        self.delayed = []

    def call(self, method, request):
        rng = self.rng
        if self.delayed and rng.random() < 0.3:
            with contextlib.suppress(Refused):
                self._deliver(*self.delayed.pop(rng.randrange(len(self.delayed))))
        if self.down_for:
            self.down_for -= 1
            raise CoordinatorUnavailable
        fate = rng.choices(
            ["fine", "repeated", "reply lost", "dies before", "dies after"], [70, 15, 7, 4, 4]
        )[0]
        reply = self._deliver(method, request, commit=fate != "dies before")
        if fate == "repeated" and method != "register":
            self.delayed.append((method, request))
        if fate.startswith("dies"):
            self.bench.crash()
            self.down_for = rng.choice([0, 0, 1, 2, 3, 15])
        if fate not in ("fine", "repeated"):
            raise CoordinatorUnavailable
        return reply

    def insist(self, method, request, tries=10):
        for _ in range(tries):
            with contextlib.suppress(CoordinatorUnavailable):
                return self.call(method, request)
        return None

    def _deliver(self, method, request, commit=True):
        reply = getattr(self.bench.core, method)(request)
        if commit:
            self.bench.journal.commit()
        return reply


class Killed(Exception):
    pass


class Job:
    def __init__(self, network, rng):
        self.network, self.rng = network, rng
        self.bad_batches = set(rng.sample(range(1, STEPS), rng.choice([0, 2, 6, 6, 150])))
        # Step -> the highest learning-rate factor that survives it. Nothing survives 0.
        self.cliffs = {rng.randrange(1, STEPS - 40): rng.choice([0.5, 0.5, 0.25, 0.125, 0]) for _ in range(2)}
        self.mirror = RunRecord(run_id="id").overrides
        self.saved = [(0, 0, None)]  # step, revision, spoilt since
        self.attempt, self.work, self.rises = 0, 0, 0
        self.acknowledged, self.applied = set(), []

    def run(self):
        while True:
            try:
                return self._attempt()
            except Killed:
                loss = LostWorker(attempt=self.attempt, incident=incident(kind=Kind.WORKER_LOST))
                request = SuperviseRequest(job="job", attempt=self.attempt, losses=(loss,))
                verdict = self.network.insist("supervise", request, tries=1000).verdict
                self.acknowledged.add(verdict.id)
                if Action.HALT in verdict.actions:
                    return "out of restarts"
                self.attempt += 1

    def _attempt(self):
        self.who, self.outbox, self.commands = worker(attempt=self.attempt), Outbox(), {}
        record = RunRecord(run_id="id", overrides=self.mirror)
        request = RegisterRequest(worker=self.who, config_json="{}", record=record)
        merged = self.network.insist("register", request, tries=1000).record
        assert merged.overrides.remedies[: self.mirror.revision] == self.mirror.remedies, (
            "a remedy was undone"
        )
        self.mirror = merged.overrides
        self._restore(STEPS)
        while self.step < STEPS:
            self.work += 1
            assert self.work < 40 * STEPS, "an endless loop"
            self._maybe_die(0.002)
            if fault := self._next_fault():
                if Action.HALT in self._handle(fault).incident.actions:
                    return "halted"
            else:
                self._advance()
        return "finished"

    def _next_fault(self):
        for command in self.commands.values():
            if command.id not in self.applied and self.spoilt is None:
                found = incident(self.step, Kind.COMMAND, id=command.id)
                return Fault(incident=found, evidence=Evidence(onset=self.step), command=command)
        if self.spoilt is not None and self.step >= self.spoilt + DETECTION_LAG:
            self.rises += 1  # a real divergence rises to another height each time
            evidence = Evidence(onset=self.spoilt, unstable=True, level=3.0**self.rises)
            return Fault(incident=incident(self.step, Kind.DIVERGENCE), evidence=evidence)
        if self.step in self.bad_batches and self.step not in self.mirror.skipped:
            trials = (Trial(experiment=Experiment.NEXT_BATCH, passed=True),)
            onset = self.step if self.spoilt is None else self.spoilt
            return Fault(
                incident=incident(self.step, phase="input"), evidence=Evidence(onset=onset, trials=trials)
            )
        return None

    def _handle(self, fault):
        directive = policy.decide_locally(fault, self.mirror, CONFIG)
        if directive:
            self.outbox.add(directive.incident)
        else:
            directive = self._ask(fault)
            self._maybe_die(0.1)  # with the directive journalled, but not yet in the run folder
        assert directive.id not in self.applied, "a directive was applied twice"
        self.applied.append(directive.id)
        self.mirror = directive.overrides
        if directive.rollback_to is not None:
            self._maybe_die(0.1)
            self._restore(directive.rollback_to)
            assert self.spoilt is None, "back to a bad state"
        return directive

    def _ask(self, fault):
        directive = self.network.insist(
            "decide", DecideRequest(worker=self.who, fault=fault, overrides=self.mirror)
        )
        if directive is None:
            directive = policy.decide(fault, self.mirror, CONFIG)
            self.outbox.add(Decision(fault=fault, overrides=self.mirror, directive=directive))
            return directive
        assert directive == policy.decide(fault, self.mirror, CONFIG)
        self.acknowledged.add(directive.id)
        return directive

    def _advance(self):
        if self.spoilt is None and self.mirror.settings_at(self.step).lr_factor > self.cliffs.get(
            self.step, 1
        ):
            self.spoilt = self.step
        self.step += 1
        if self.step % SAVE_EVERY == 0:
            self.saved.append((self.step, self.mirror.revision, self.spoilt))
            self.outbox.add(checkpoint(self.step, revision=self.mirror.revision))
            with contextlib.suppress(CoordinatorUnavailable):
                self._sync()

    def _sync(self):
        if self.rng.random() < 0.03:
            command = Command(verb="rollback", to_step=self.rng.randrange(self.step))
            self.network.call("order", OrderRequest(name="gpt", command=command))
        reply = self.network.call("sync", batch := self.outbox.batch(self.who))
        assert reply.registered, "an acknowledged registration was lost"
        self.outbox.delivered(batch)
        self.acknowledged.update(each.id for each in batch.incidents)
        self.commands.update((command.id, command) for command in reply.commands)

    def _restore(self, latest):
        usable = [each for each in self.saved if each[0] <= latest and not self.mirror.abandons(*each[:2])]
        self.step, _, self.spoilt = usable[-1]

    def _maybe_die(self, chance):
        if self.rng.random() < chance:
            raise Killed


def simulate(dir, seed):
    rng, bench = random.Random(seed), Bench(dir)
    job = Job(Network(bench, rng), rng)
    try:
        outcome = job.run()
        bench.crash()
        history = bench.journal.reader.history(RunQuery(name="gpt"))
    finally:
        bench.journal.close()
    assert job.acknowledged <= {each.id for each in history.incidents}, "an acknowledged record was lost"
    assert job.mirror.latest.lr_factor >= CONFIG.min_lr_factor
    if outcome != "out of restarts":
        assert job.spoilt is None, "the run ended in a bad state"
    if outcome == "finished":
        assert len(job.mirror.skipped) <= 0.15 * STEPS and 0 not in job.cliffs.values()
    return outcome


THOUSANDS = [
    pytest.param(range(n, n + 500), marks=[pytest.mark.slow, *[pytest.mark.extra] * (n > 150)])
    for n in range(150, 3150, 500)
]
# The crashes are the process's, not the machine's, so waiting for a real disk would prove nothing more.
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


@pytest.mark.parametrize("seeds", [range(150), *THOUSANDS], ids=str)
def test_no_schedule_breaks_a_promise(seeds):
    outcomes = Counter()
    for seed in seeds:
        with tempfile.TemporaryDirectory(dir=IN_MEMORY) as dir:
            try:
                outcomes[simulate(Path(dir), seed)] += 1
            except Exception as error:
                error.add_note(f"with seed {seed}")
                raise
    assert min(outcomes["finished"], outcomes["halted"]) > len(seeds) / 5, outcomes
