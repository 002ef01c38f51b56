"""Sums a run up for operators."""

from guard.coordinator.core import Coordinator
from guard.coordinator.run import Run
from guard.wire.messages import RankStatus, RunQuery, RunStatus, StatusReply


def status(coordinator: Coordinator, query: RunQuery) -> StatusReply:
    if query.name is None:
        return StatusReply(
            runs=tuple(summary(coordinator, run) for _, run in sorted(coordinator.runs.items()))
        )
    run = coordinator.named(query.name)
    now = coordinator.clock.now()
    ranks = tuple(
        RankStatus(
            rank=number,
            host=rank.worker.host,
            pid=rank.worker.pid,
            step=rank.pulse.step,
            activity=rank.pulse.activity,
            seconds=rank.pulse.seconds,
            silence=now - rank.heard,
            site=rank.pulse.site,
        )
        for number, rank in sorted(run.liveness.ranks.items())
        if run.header.outcome is None
    )
    return StatusReply(runs=(summary(coordinator, run).replace(ranks=ranks),))


def summary(coordinator: Coordinator, run: Run) -> RunStatus:
    live = [] if run.header.outcome else run.liveness.live(coordinator.clock.now())
    journalled = run.header.status(run.overrides, run.incidents.values(), run.checkpoints.values())
    hang = None if run.header.outcome else run.hang
    return journalled.replace(state=coordinator.state(run), live_ranks=len(live), hang=hang)
