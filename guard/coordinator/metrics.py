"""Prometheus metrics. No series has a rank or a host for a label, so their number depends on runs alone."""

from collections import Counter
from collections.abc import Callable, Iterator

import grpc
from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from guard.coordinator.core import Coordinator
from guard.coordinator.run import Run
from guard.coordinator.status import summary
from guard.records import Action, CheckpointState, Kind, Outcome
from guard.wire.messages import RunStatus

_HELP = {
    "run_state": "1 for the state that the run is in, 0 for the others.",
    "run_start_timestamp_seconds": "When the current attempt registered.",
    "step": "The last accepted step. It goes back after a rollback.",
    "steps_total": "Accepted steps, repeats included.",
    "last_step_timestamp_seconds": "When the last step was accepted.",
    "step_seconds_total": "Time in accepted steps.",
    "overhead_seconds_total": "The part of the time in steps that the guard's own work took.",
    "loss": "The last step's loss, averaged over the ranks.",
    "gradient_norm": "The last step's gradient norm.",
    "learning_rate": "The last step's learning rate, with the guard's factor applied.",
    "learning_rate_factor": "What the guard multiplies the learning rate by.",
    "loss_scale": "The GradScaler's scale.",
    "sparsity_ratio": "The share of prunable weights that is removed.",
    "precision_info": "The precision that the guard imposes: fp16, bf16 or fp32, or else unmanaged.",
    "incidents_total": "Incidents, by kind.",
    "actions_total": "What was done about incidents, by action.",
    "checkpoints": "Checkpoints that are written, verified, healthy or rejected.",
    "healthy_checkpoint_step": "The step of the newest healthy checkpoint.",
    "healthy_checkpoint_timestamp_seconds": "When the newest healthy checkpoint was written.",
    "checkpoint_duration_seconds": "How long the newest checkpoint took to write and verify.",
    "checkpoint_size_bytes": "The size of the newest checkpoint.",
    "recoveries_total": "Rollbacks, restarts and other remedies after which training went on.",
    "recovery_seconds_total": "Time from the last step before each recovery to the first one after it.",
    "useful_time_ratio": "Time in steps that were not undone, over the time in all steps and recoveries.",
    "steps_at_risk": "The most steps that would be trained again if a worker died now.",
    "agents_live": "Ranks heard within hang_timeout or 60 s, whichever is less.",
    "agents_expected": "The run's world size.",
}
_STATES = ("running", "lost", *Outcome)
_RPC_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 5.0)


class Metrics:
    """Use it on the coordinator's event loop only."""

    def __init__(
        self,
        coordinator: Coordinator,
        journal_writable: Callable[[], bool],
        webhook_failures: Callable[[], int],
    ) -> None:
        self._coordinator = coordinator
        self._journal_writable = journal_writable
        self._webhook_failures = webhook_failures
        self._requests: Counter[tuple[str, str]] = Counter()
        self._durations = Histogram(
            "guard_rpc_duration_seconds",
            "The time to answer a call. PlaceOrder waits on purpose.",
            ["method"],
            registry=None,
            buckets=_RPC_BUCKETS,
        )

    def observe(self, method: str, code: grpc.StatusCode, seconds: float) -> None:
        self._requests[method, code.name] += 1
        self._durations.labels(method).observe(seconds)

    def collect(self) -> list[Metric]:
        return [*self._of_runs(), *self._of_the_server()]

    def _of_runs(self) -> Iterator[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                f"guard_{name}", help
            )
            for name, help in _HELP.items()
        }
        for run in self._coordinator.runs.values():
            status = summary(self._coordinator, run)
            for name, value in _plain(run, status).items():
                if value is not None:
                    families[name].add_sample(f"guard_{name}", {"run": run.name}, value)
            for name, labels, value in _labelled(run, status):
                families[name].add_sample(f"guard_{name}", {"run": run.name, **labels}, value)
        yield from families.values()

    def _of_the_server(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "guard_rpc_requests_total", "Calls, by gRPC status.", labels=["method", "code"]
        )
        for labels, count in self._requests.items():
            requests.add_metric(labels, count)
        yield requests
        for durations in self._durations.collect():
            durations.samples = [
                sample for sample in durations.samples if not sample.name.endswith("_created")
            ]
            yield durations
        yield GaugeMetricFamily(
            "guard_journal_writable", "0 while writes to the journal fail.", float(self._journal_writable())
        )
        yield CounterMetricFamily(
            "guard_webhook_failures_total", "Webhook messages that were given up.", self._webhook_failures()
        )


def _plain(run: Run, status: RunStatus) -> dict[str, float | None]:
    totals = run.header.totals
    values: dict[str, float | None] = {
        "run_start_timestamp_seconds": run.header.started,
        "steps_total": totals.steps,
        "step_seconds_total": totals.step_seconds,
        "overhead_seconds_total": totals.guard_seconds,
        "learning_rate_factor": status.settings.lr_factor,
        "recoveries_total": totals.recoveries,
        "recovery_seconds_total": totals.recovery_seconds,
        "useful_time_ratio": totals.useful_share,
        "steps_at_risk": max((each.pulse.steps_at_risk for each in run.liveness.ranks.values()), default=0),
        "agents_live": status.live_ranks,
        "agents_expected": status.world_size,
    }
    step = status.last_step
    if step:
        values |= {
            "step": step.step,
            "last_step_timestamp_seconds": step.time,
            "loss": step.loss,
            "gradient_norm": step.grad_norm,
            "learning_rate": step.lr,
            "loss_scale": step.loss_scale,
            "sparsity_ratio": step.sparsity,
        }
    healthy = status.healthy_checkpoint
    if healthy:
        values |= {
            "healthy_checkpoint_step": healthy.step,
            "healthy_checkpoint_timestamp_seconds": healthy.time,
        }
    newest = max(run.checkpoints.values(), key=lambda checkpoint: checkpoint.time, default=None)
    if newest:
        values |= {"checkpoint_duration_seconds": newest.seconds, "checkpoint_size_bytes": newest.size}
    return values


def _labelled(run: Run, status: RunStatus) -> Iterator[tuple[str, dict[str, str], float]]:
    """Every label value is there from the start, or `increase` would miss a run's first incident."""
    for state in _STATES:
        yield "run_state", {"state": state}, state == status.state
    for kind in Kind:
        yield "incidents_total", {"kind": kind}, run.kinds[kind]
    for action in Action:
        yield "actions_total", {"action": action}, run.actions[action]
    held = Counter(checkpoint.state for checkpoint in run.checkpoints.values())
    for stage in CheckpointState:
        if stage is not CheckpointState.DELETED:
            yield "checkpoints", {"state": stage}, held[stage]
    precision = status.settings.precision or run.header.config.precision or "unmanaged"
    yield "precision_info", {"precision": precision}, 1
