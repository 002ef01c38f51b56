"""What the coordinator does with each request. No network, no threads and no waiting: see service.py.

A reply may be sent only once the journal has committed what the request changed.
"""

import time
from collections.abc import Callable

from guard import policy
from guard.coordinator import admission
from guard.coordinator.hosts import FaultyHosts
from guard.coordinator.journal import Journal
from guard.coordinator.liveness import Liveness, UptimeClock
from guard.coordinator.run import Listener, Run
from guard.coordinator.stored import RunHeader
from guard.policy.restarts import RestartBudget
from guard.records import Directive, Incident, Outcome, Worker
from guard.runs.run_folder import RunRecord
from guard.wire import limits
from guard.wire.messages import (
    DecideRequest,
    Decision,
    LostWorker,
    Order,
    OrderRequest,
    RegisterReply,
    RegisterRequest,
    SuperviseReply,
    SuperviseRequest,
    SyncReply,
    SyncRequest,
    job_digest,
)
from guard.wire.methods import Fenced, Malformed, OverLimit, Refused, UnknownRun

EXPIRY_SECONDS = 3600.0
"""How long a run that has ended or fallen silent stays in memory, in `guard status` and in the metrics."""
HEARTBEATS_PER_SECOND = 500
"""Beyond this rate, ranks other than 0 are asked to slow down."""
_TICKS_PER_TIMEOUT = 100
_SHORTEST_TICK = 0.25
_LONGEST_TICK = 0.9 * UptimeClock.LONGEST_TICK


def heartbeat_pause(agents: int) -> float:
    return min(agents / HEARTBEATS_PER_SECOND, 20.0)


class Coordinator:
    """The state of all live runs, with one method for each RPC."""

    def __init__(
        self,
        journal: Journal,
        listener: Listener | None = None,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self.journal = journal
        self.clock = UptimeClock(monotonic)
        self.runs: dict[str, Run] = {}
        self._listener = listener
        self._hosts = FaultyHosts()
        self._agents = 0

    def load_recent_runs(self) -> None:
        """Reopen runs after a restart, so that the jobs which trained on meanwhile keep their names."""
        for name in self.journal.reader.names(since=time.time() - EXPIRY_SECONDS)[-limits.LIVE_RUNS :]:
            found = self.journal.reader.find(name)
            if found:
                self._open(*found)

    def register(self, request: RegisterRequest) -> RegisterReply:
        worker = request.worker
        now = self.clock.now()
        config = admission.check_registration(request)
        holder = self.runs.get(worker.run)
        if holder and admission.must_wait(holder, request, now):
            leader = holder.header.leader
            return RegisterReply(holder=leader.replace(run_id="", job=job_digest(leader.job)))
        if holder is None and len(self.runs) >= limits.LIVE_RUNS:
            self._make_room()
        budget = RestartBudget(limit=config.max_restarts)
        fresh = RunHeader(leader=worker, config=config, budget=budget, started=time.time(), updated=0.0)
        if holder and holder.header.leader.run_id == worker.run_id:
            run = holder
        else:
            found = self.journal.reader.find(worker.run, worker.run_id)
            if found:
                admission.check_current(found[1], worker)
            run = self._open(*found or (self.journal.new_key(), fresh))
        self._hand_over(run, fresh, holder, training=request.training)
        run.folder = request.folder
        mirror = request.record
        if request.training or mirror.overrides.revision >= run.overrides.revision:
            run.set_overrides(mirror.overrides)
        for incident in mirror.incidents:
            run.record(incident, news=False)
        record = RunRecord(
            run_id=worker.run_id, overrides=run.overrides, incidents=tuple(run.incidents.values())
        )
        return RegisterReply(record=record)

    def _make_room(self) -> None:
        idle = [run for run in self.runs.values() if self.state(run) not in ("running", Outcome.RESTARTING)]
        if not idle:
            raise OverLimit(f"this coordinator already serves {limits.LIVE_RUNS} live runs, its limit")
        del self.runs[min(idle, key=lambda run: run.heard).name]

    def _hand_over(self, run: Run, fresh: RunHeader, holder: Run | None, *, training: bool) -> None:
        """Make the registering attempt the one that speaks for the run."""
        before = run.header
        worker = fresh.leader
        now = self.clock.now()
        budget = before.budget.replace(limit=fresh.config.max_restarts)
        last = holder.header if holder else before
        if last.leader.job != worker.job:
            run.update(former_jobs=(*last.former_jobs[-15:], last.leader.job))
        if before.leader.job != worker.job:
            budget = budget.replace(used=0)
            run.update(last_loss=None)
        if not (training and before.leader == worker):
            run.update(started=fresh.started)
            run.orders.expire("the run was started again before its next step")
            run.begin_attempt(Liveness(worker.world_size, fresh.config.hang_timeout, now))
        run.update(leader=worker, config=fresh.config, budget=budget, outcome=None)
        run.leader_heard = now

    def sync(self, request: SyncRequest) -> SyncReply:
        worker = request.worker
        now = self.clock.now()
        run = self._run_of(worker)
        if run is None:
            return SyncReply(registered=False)
        admission.check_reports(request, run.header.leader.world_size)
        if request.pulse:
            run.liveness.hear(worker, request.pulse, now)
        for decision in request.decisions:
            run.note_decision(decision)
        for incident in request.incidents:
            run.record(incident)
        for relayed in request.relayed:
            run.liveness.hear(relayed.worker, relayed.pulse, now, carrier=worker.rank)
            run.note_rank(relayed)
        for checkpoint in request.checkpoints:
            run.note_checkpoint(checkpoint)
        run.note_rank(request)
        announces = run.hang is not None and worker.rank == run.liveness.first_caller
        if worker.rank != 0:
            pause = min(heartbeat_pause(self._agents), run.header.config.hang_timeout / 8)
            return SyncReply(pause=pause, hang=run.hang, announces_hang=announces)
        run.leader_heard = now
        if request.steps:
            run.note_steps(request.steps)
        if request.outcome and not run.verdict(worker.attempt):
            run.end(request.outcome)
        return SyncReply(
            commands=run.orders.waiting(), notices=tuple(run.notices), hang=run.hang, announces_hang=announces
        )

    def decide(self, request: DecideRequest) -> Directive:
        worker = request.worker
        fault = request.fault
        run = self._run_of(worker)
        if run is None:
            raise UnknownRun(f"the run {worker.run!r} is not registered")
        if worker.rank != 0:
            raise Malformed("only rank 0 asks for decisions")
        admission.check_incident(fault.incident)
        directive = self.journal.get(run.key, Directive, fault.incident.id)
        if directive:
            return directive
        if run.verdict(worker.attempt):
            raise Fenced(f"attempt {worker.attempt} of {run.name!r} was declared lost")
        directive = policy.decide(fault, request.overrides, run.header.config)
        run.set_overrides(directive.overrides)
        run.note_decision(Decision(fault=fault, overrides=request.overrides, directive=directive))
        run.record(directive.incident)
        return directive

    def supervise(self, request: SuperviseRequest) -> SuperviseReply:
        runs = [run for run in self.runs.values() if run.header.leader.job == request.job]
        if not runs:
            return SuperviseReply(registered=False)
        run = max(runs, key=lambda run: run.leader_heard)  # a script may train several runs in turn
        run.supervisor_heard = self.clock.now()
        for loss in request.losses:
            admission.check_incident(loss.incident)
            run.lose(loss)
        for incident in request.incidents:
            admission.check_incident(incident)
            run.record(incident)
        explained = run.header.outcome in (Outcome.HALTED, Outcome.STOPPED, Outcome.PREEMPTED)
        if request.outcome and not explained:
            run.end(request.outcome)
        if run.header.outcome is None and request.attempt == run.header.leader.attempt:
            self._inspect(run, run.supervisor_heard)
        return SuperviseReply(
            verdict=run.verdict(request.attempt),
            name=run.name,
            folder=run.folder,
            step=run.step,
            budget=run.header.budget,
            faulty_hosts=self._hosts.faulty(time.time()),
        )

    def order(self, request: OrderRequest) -> Order:
        run = self.named(request.name)
        order = run.orders.get(request.command.id)
        if order:
            return order
        admission.check_command(request.command)
        state = self.state(run)
        if state != "running":
            raise Refused(f"the run {run.name!r} is not live: its state is {state}")
        return run.orders.place(request.command, run.header.leader.world_size)

    def tick(self) -> None:
        """Look for hangs and stragglers, and let old runs go. `seconds_to_next_tick` says how often."""
        now = self.clock.now()
        self._agents = sum(
            len(run.liveness.ranks) for run in self.runs.values() if run.header.outcome is None
        )
        for run in list(self.runs.values()):
            if run.header.outcome is None:
                self._inspect(run, now)
            patience = EXPIRY_SECONDS + (0 if run.header.outcome else run.header.config.hang_timeout)
            if now - run.heard > patience and not self.journal.dirty:
                del self.runs[run.name]

    def seconds_to_next_tick(self) -> float:
        """An embedded coordinator ticks on the job's own CPU time, so it does no more than hangs call for."""
        timeout = min((run.header.config.hang_timeout for run in self.runs.values()), default=0.0)
        return min(max(timeout / _TICKS_PER_TIMEOUT, _SHORTEST_TICK), _LONGEST_TICK)

    def _inspect(self, run: Run, now: float) -> None:
        leader = run.header.leader
        hang = run.liveness.find_hang(now)
        if not (hang and hang.is_certain and leader.supervised):
            run.note_hang(hang, now)
        elif now - run.supervisor_heard <= admission.LEASE_SECONDS:  # else nobody would carry a restart out
            run.lose(LostWorker(attempt=leader.attempt, incident=hang.incident(is_left_running=False)))
        for straggler in run.liveness.find_stragglers(now):
            self._warn_once(run, straggler)

    def named(self, name: str) -> Run:
        if name not in self.runs:
            known = ", ".join(sorted(self.runs)[:10]) or "none"
            raise UnknownRun(f"the coordinator has no current run named {name!r:.120} (it has: {known})")
        return self.runs[name]

    def state(self, run: Run) -> str:
        silent = self.clock.now() - run.heard > admission.LOST_SECONDS
        if run.header.outcome in (None, Outcome.RESTARTING) and silent:
            return "lost"
        return str(run.header.outcome or "running")

    def _run_of(self, worker: Worker) -> Run | None:
        """Return the run that the worker's attempt speaks for, or None until its rank 0 has registered."""
        run = self.runs.get(worker.run)
        if run is None:
            return None
        admission.check_current(run.header, worker)
        leader = run.header.leader
        if admission.attempt_of(leader) != admission.attempt_of(worker):
            return None
        if not 0 <= worker.rank < leader.world_size:
            raise Malformed(f"there is no rank {worker.rank} among {leader.world_size}")
        return run

    def _open(self, key: int, header: RunHeader) -> Run:
        run = self.runs[header.leader.run] = Run(
            self.journal, key, header, self.clock.now(), self._on_incident
        )
        for incident in run.incidents.values():
            self._hosts.note(incident)
        return run

    def _on_incident(self, run: Run, incident: Incident) -> None:
        if self._listener:
            self._listener(run, incident)
        warning = self._hosts.note(incident)
        if warning:
            self._warn_once(run, warning)

    def _warn_once(self, run: Run, warning: Incident) -> None:
        id = f"{warning.kind}:{warning.rank}:{warning.host}"[: limits.LABEL_CHARS]
        if id not in run.incidents:
            run.warn(warning.replace(id=id))
