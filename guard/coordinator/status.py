"""Sums a run up for operators."""

from guard.coordinator.core import Coordinator
from guard.coordinator.run import Run
from guard.wire.messages import RankStatus, RunQuery, RunStatus, StatusReply


def status(coordinator: Coordinator, query: RunQuery) -> StatusReply:
    if query.name is None:
        return StatusReply(
            runs=tuple(summary(coordinator, run) for _, run in sorted(coordinator.runs.items()))
        )
    run, now = coordinator.named(query.name), coordinator.clock.now()
    ranks = tuple(
        RankStatus(
            rank=number,
            host=rank.worker.host,
            pid=rank.worker.pid,
            step=rank.pulse.step,
            activity=rank.pulse.activity,
            seconds=rank.pulse.seconds,
            silence=now - rank.heard,
        )
        for number, rank in sorted(run.liveness.ranks.items())
        if not rank.closed and run.header.outcome is None
    )
    return StatusReply(runs=(summary(coordinator, run).replace(ranks=ranks),))


def summary(coordinator: Coordinator, run: Run) -> RunStatus:
    header, settings = run.header, run.overrides.latest
    return RunStatus(
        name=run.name,
        run_id=header.leader.run_id,
        state=coordinator.state(run),
        attempt=header.leader.attempt,
        world_size=header.leader.world_size,
        live_ranks=0 if header.outcome else len(run.liveness.live(coordinator.clock.now())),
        last_step=header.last_step,
        settings=settings,
        pruning=settings.pruning or header.config.pruning,
        incidents=run.kinds.total(),
        last_incident=next(reversed(run.incidents.values()), None),
        healthy_checkpoint=run.healthy_checkpoint,
    )
