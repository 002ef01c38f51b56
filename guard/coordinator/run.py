"""One run as the coordinator knows it. Every change goes to the journal as it is made."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

from guard.coordinator.hang_report import Hang
from guard.coordinator.journal import Journal
from guard.coordinator.liveness import Liveness
from guard.coordinator.orders import Orders
from guard.coordinator.stored import RunHeader
from guard.policy.restarts import decide_restart, refill
from guard.records import (
    Action,
    CheckpointReport,
    CheckpointState,
    Incident,
    Outcome,
    Overrides,
    StepReport,
)
from guard.text.messages import CORRECTION, parse
from guard.wire import limits
from guard.wire.messages import Decision, LostWorker, RelayedHeartbeat, SyncRequest

Listener = Callable[["Run", Incident], None]

_ROUTINE = {Action.SKIP, Action.RETRY, Action.HALT}


class Run:
    """A live run: its header, overrides, incidents, checkpoints, orders and heartbeats."""

    def __init__(self, journal: Journal, key: int, header: RunHeader, now: float, listener: Listener) -> None:
        self._journal = journal
        self._listener = listener
        self.key = key
        self.header = header
        self.overrides = journal.reader.overrides(key)
        self.orders = Orders(journal, key)
        reports = journal.reader.entries(key, CheckpointReport)
        self.checkpoints = {each.name: each for each in reports if each.state is not CheckpointState.DELETED}
        self.incidents: dict[str, Incident] = {}
        self.kinds: Counter[str] = Counter()
        self.actions: Counter[str] = Counter()
        for incident in journal.reader.entries(key, Incident):
            self._count(incident)
        self.liveness = Liveness(header.leader.world_size, header.config.hang_timeout, now)
        self.folder: str | None = None
        """Kept out of the journal, because a URL may hold a password."""
        self.leader_heard = now
        self.supervisor_heard = -math.inf
        self.notices: deque[Incident] = deque(maxlen=8)
        """The coordinator's latest warnings, which rank 0 passes on to the user."""
        self.hang: Incident | None = None
        """The hang that stands now, if no launcher acts on it."""
        self._last_hang: Incident | None = None
        self._hang_reported = -math.inf
        self._disrupted = -math.inf
        """The Unix time of the latest remedy that interrupted training."""

    @property
    def name(self) -> str:
        return self.header.leader.run

    @property
    def heard(self) -> float:
        return max(self.leader_heard, self.supervisor_heard)

    @property
    def step(self) -> int:
        """Where the run is, as far as is known."""
        reported = self.header.last_step.step + 1 if self.header.last_step else 0
        leader = self.liveness.ranks.get(0)
        return leader.pulse.step if leader else reported

    def update(self, **changes: Any) -> None:
        self.header = self.header.replace(updated=time.time(), **changes)
        self._journal.put_header(self.key, self.header)

    def set_overrides(self, overrides: Overrides) -> None:
        self.overrides = overrides
        self._journal.put(self.key, "", overrides)

    def end(self, outcome: Outcome) -> None:
        self.update(outcome=outcome)
        self.orders.expire(f"the run ended ({outcome}) before its next step")

    def record(self, incident: Incident, *, news: bool = True) -> None:
        """Add an incident or replace its earlier version. Without `news`, nobody is told."""
        known = self.incidents.get(incident.id)
        is_correction = CORRECTION in parse(incident.message).lines  # it may take actions away
        has_lost_actions = known is not None and known.actions and not (incident.actions or is_correction)
        if known and (known == incident or known.count > incident.count or has_lost_actions):
            return  # a duplicate, or a version that was overtaken on its way
        self._count(incident)
        self._journal.put(self.key, incident.id, incident)
        if news and (known is None or known.actions != incident.actions):
            if set(incident.actions) - _ROUTINE:
                self._disrupted = incident.time
            self._listener(self, incident)

    def warn(self, warning: Incident) -> None:
        self.notices.append(warning)
        self.record(warning)

    def note_hang(self, hang: Hang | None, now: float) -> None:
        """Warn of a hang that nobody ends, once until the job has made another step."""
        if hang and self._hang_reported <= self.liveness.stepped:
            self._hang_reported = now
            self._last_hang = hang.incident(is_left_running=True)
            self.warn(self._last_hang)
        self.hang = self._last_hang if hang else None

    def begin_attempt(self, liveness: Liveness) -> None:
        """Forget the heartbeats and the hang of the workers before."""
        self.liveness = liveness
        self.hang = None
        self._hang_reported = -math.inf

    def _count(self, incident: Incident) -> None:
        known = self.incidents.get(incident.id)
        self.kinds[incident.kind] += known is None
        self.actions.update(set(incident.actions).difference(known.actions if known else ()))
        self.incidents[incident.id] = incident
        if len(self.incidents) > limits.KEPT_ENTRIES:
            del self.incidents[next(iter(self.incidents))]

    def note_decision(self, decision: Decision) -> None:
        """Record a decision. It may come late, or twice."""
        directive = decision.directive
        self._journal.put(self.key, directive.id, decision.fault)
        self._journal.put(self.key, directive.id, directive)
        if directive.overrides.revision > self.overrides.revision:
            self.set_overrides(directive.overrides)
        self.orders.decided(directive, decision.overrides)

    def note_rank(self, news: SyncRequest | RelayedHeartbeat) -> None:
        """Record which directives a rank has carried out, and whether it has ended."""
        for confirmation in news.confirmations:
            self.orders.confirm(news.worker.rank, confirmation)
        if news.outcome:
            self.liveness.close(news.worker.rank)

    def note_checkpoint(self, checkpoint: CheckpointReport) -> None:
        self._journal.put(self.key, checkpoint.name, checkpoint)
        self.checkpoints[checkpoint.name] = checkpoint
        if checkpoint.state is CheckpointState.DELETED:
            del self.checkpoints[checkpoint.name]
        elif len(self.checkpoints) > limits.KEPT_ENTRIES:
            del self.checkpoints[next(iter(self.checkpoints))]
        self.update(budget=refill(self.header.budget, checkpoint))

    def note_steps(self, steps: Sequence[StepReport]) -> None:
        self._journal.put_steps(self.key, steps)
        last = self.header.last_step
        furthest = self.header.furthest_step
        if last and (last.step, last.time) == (steps[-1].step, steps[-1].time):
            return  # the same batch again
        sums = self.header.totals.model_dump()
        for step in steps:
            if last and (undone := _undone_for_good(last, step)):
                sums["repeated_seconds"] += undone * sums["step_seconds"] / sums["steps"]
            sums["steps"] += 1
            sums["step_seconds"] += step.seconds
            sums["guard_seconds"] += step.guard_seconds
            sums["repeated_seconds"] += step.seconds if step.step <= furthest else 0.0
            if last and last.time <= self._disrupted <= step.time:
                sums["recoveries"] += 1
                sums["recovery_seconds"] += max(0.0, step.time - step.seconds - last.time)
                self._disrupted = -math.inf
            last = step
            furthest = max(furthest, step.step)
        self.update(last_step=last, furthest_step=furthest, totals=self.header.totals.replace(**sums))

    def verdict(self, attempt: int) -> Incident | None:
        loss = self.header.last_loss
        return loss.incident if loss and loss.attempt == attempt else None

    def lose(self, loss: LostWorker) -> None:
        """End an attempt whose worker is dead or hung, with a restart or a halt."""
        incident = loss.incident
        last = self.header.last_loss
        if last and loss.attempt <= last.attempt:
            if not (incident.actions and incident.id == last.incident.id):
                return
            budget = self.header.budget  # our answer was lost, and what the launcher then did is what counts
        elif incident.actions:
            budget = self.header.budget.replace(used=self.header.budget.used + 1)
        else:
            incident, budget = decide_restart(
                incident.replace(step=self._step_of(incident)), self.header.budget
            )
        self.update(budget=budget, last_loss=loss.replace(incident=incident))
        self.record(incident)
        if loss.attempt >= self.header.leader.attempt:
            self.end(Outcome.HALTED if Action.HALT in incident.actions else Outcome.RESTARTING)

    def _step_of(self, incident: Incident) -> int:
        """Ranks keep in step, and the lost one's own last heartbeat may be many steps old."""
        rank = max(self.liveness.ranks.values(), key=lambda rank: rank.heard, default=None)
        return rank.pulse.step if rank else max(incident.step, self.step)


def _undone_for_good(last: StepReport, step: StepReport) -> int:
    """Return how many updates were taken back between two reports, and will not show as repeated steps.

    The steps of a script that owns its loop go on forward after a rollback.
    """
    if last.updates is None or step.updates is None:
        return 0
    undone = last.updates + 1 - step.updates
    repeated = max(last.step + 1 - step.step, 0)
    return max(undone - repeated, 0)
