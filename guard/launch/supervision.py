"""The launcher's loop: start the workers, see how they end, and start them again where that can help."""

import contextlib
import logging
import signal
import time
from typing import Any

import ray

from guard.config import GuardConfig, load_config
from guard.endings import Halted, Preempted
from guard.errors import UsageError
from guard.launch.attempt import Attempt
from guard.launch.bad_gpus import diagnose_gpus, replace_pods
from guard.launch.coordination import Coordination, coordinate
from guard.launch.exits import COLLECTIVE_FAILURES, ExitKind, WorkerExit, WorkerFailed, root_cause
from guard.launch.job_spec import JobSpec
from guard.launch.node_services import NodeServices
from guard.launch.placement import (
    Node,
    can_grow,
    check_room,
    has_queue,
    place,
    preferred_nodes,
    room,
    usable_nodes,
)
from guard.launch.ray_internals import draining_node_ids
from guard.launch.stop_requests import stop_requests
from guard.launch.worker_group import WorkerGroup
from guard.records import Action, Kind
from guard.runs.assignment import Assignment

logger = logging.getLogger(__name__)

_RESET_SECONDS = 30.0  # a large process takes a while to die
_SLOW_START_SECONDS = 60.0
_RECOUNT_SECONDS = 2.0
_START_RETRIES = 2
_REMINDER_SECONDS = 600.0
_LEAST_SAVE_SECONDS = 60.0
_SAVED_BYTES_PER_SECOND = 50e6
"""For each rank, on storage that all write to at once."""
_HOST_FAULTS = (ExitKind.DEVICE_FAILED, ExitKind.LINK_FAILED, ExitKind.TIMED_OUT)
_WITHOUT_A_SAVE = (ExitKind.LOST, ExitKind.HUNG, *COLLECTIVE_FAILURES)


def seconds_to_save(state_bytes: int) -> float:
    """Return the time that a rank is allowed for saving a state of this size."""
    return _LEAST_SAVE_SECONDS + state_bytes / _SAVED_BYTES_PER_SECOND


def supervise(spec: JobSpec, assignment: Assignment) -> Any:
    """Run the job to its end, and return Ray's reference to Ray Train's `Result`."""
    check_room(spec.demand, is_private=spec.is_private, spare_cpus=int(spec.train_job.reads_data))
    config = load_config(assignment.config)
    host = None if spec.is_private else ray.util.get_node_ip_address()
    with (
        stop_requests() as stops,
        coordinate(assignment, config, host) as coordination,
        contextlib.closing(NodeServices(assignment.job, enabled=config.failover.enabled)) as services,
        contextlib.closing(_Job(spec, config, coordination, services, stops)) as job,
    ):
        return job.run(assignment.replace(gpus=spec.demand.per_worker.get("GPU", 0)))


class _Job:
    """Runs attempts until one finishes or no restart is allowed."""

    def __init__(
        self,
        spec: JobSpec,
        config: GuardConfig,
        coordination: Coordination,
        services: NodeServices,
        stops: list[int],
    ) -> None:
        self._services = services
        self._runtime_env: dict[str, Any] = {}
        self._spec = spec
        self._config = config
        self._coordination = coordination
        self._stops = stops
        self._group: WorkerGroup | None = None
        self._convicted: set[str] = set()
        """Hosts that were shown to compute wrongly or to have a bad GPU, and are never used again."""
        self._suspects: set[str] = set()
        """Hosts that the next attempt leaves if it can, although they have too few strikes to be faulty."""

    def run(self, assignment: Assignment) -> Any:
        while True:
            group = self._group or self._start_group_or_save()
            if group.is_broken:  # a node went away during the start
                ended = root_cause(group.exits.values())
            else:
                group.start(
                    assignment.replace(attempt=self._coordination.attempt),
                    self._coordination.variables,
                    self._services,
                )
                ended = Attempt(group, self._coordination, self._stops, self._grace).watch()
            if ended.kind is ExitKind.FINISHED:
                return group.finish()
            if self._stops[:1] == [signal.SIGTERM] and ended.kind in _WITHOUT_A_SAVE:
                self._services.rescue(None, is_hung=False, seconds=self._grace())
                self._write_out_state()
            self._obey_stop(ended)
            ended, bad_nodes = diagnose_gpus(
                ended, group.exits.values(), group.nodes, group.gpus, self._obey_stop
            )
            self._convicted |= {node.host for node in bad_nodes}
            self._allow_restart(ended, group)
            self._coordination.attempt += 1
            self._let_survivors_save(ended, group)
            is_broken_device = ended.kind is ExitKind.DEVICE_FAILED  # it would fail the new process too
            self._suspects = {group.nodes[ended.rank].host} if is_broken_device else set()
            convicted = [node for node in group.nodes.values() if node.host in self._convicted]
            if convicted:
                self.close()
                self._services.leave(replace_pods(convicted))
            elif not self._make_ready_again(group):
                self.close()

    def close(self) -> None:
        group = self._group
        self._group = None
        if group:
            group.shutdown()

    def _start_group_or_save(self) -> WorkerGroup:
        try:
            return self._start_group(self._hosts_to_avoid())
        except (Halted, Preempted):  # no node came to replace a lost one
            self._write_out_state()
            raise

    def _write_out_state(self) -> None:
        """Keep what the survivors have saved in the nodes' memory, which ends with the launcher."""
        step = self._services.write_out(self._grace())
        if step is not None:
            logger.warning("the state before step %d is saved in the run's folder, for the next start", step)

    def _grace(self) -> float:
        return self._config.preemption_grace or seconds_to_save(self._services.largest_state())

    def _allow_restart(self, ended: WorkerExit, group: WorkerGroup) -> None:
        """Raise unless new workers are the answer to this exit."""
        incident = ended.incident
        if ended.kind is ExitKind.USAGE_ERROR:
            raise UsageError(ended.reason)
        if ended.kind is ExitKind.FAILED:
            raise WorkerFailed(ended)
        reason = f"{ended.reason}\n{ended.traceback[-4000:]}".rstrip()
        if ended.kind in (ExitKind.LOST, *_HOST_FAULTS):
            node = group.nodes.get(ended.rank)
            incident = self._coordination.worker_lost(ended.rank, node.host if node else None, reason)
        if ended.kind is ExitKind.LIBRARY_FAILED:  # no test has shown that it is the host's fault
            incident = self._coordination.worker_lost(ended.rank, None, reason)
        if ended.kind is ExitKind.DISCONNECTED:  # no rank ended first, so none is to blame
            incident = self._coordination.worker_lost(None, None, reason)
        if incident and (ended.kind is ExitKind.HALTED or Action.RESTART not in incident.actions):
            raise Halted(incident)
        if ended.kind is ExitKind.RESTART_REQUESTED:  # rank 0 has told the incident
            if incident and incident.kind is Kind.FAULTY_HOST and incident.host:
                self._convicted.add(incident.host)
            logger.warning("restarting the workers to apply the remedy")
        else:
            logger.warning("restarting the workers: %s", incident.message if incident else ended.reason)

    def _let_survivors_save(self, ended: WorkerExit, group: WorkerGroup) -> None:
        is_hung = ended.kind is ExitKind.HUNG
        if ended.kind not in (ExitKind.RESTART_REQUESTED, ExitKind.PREEMPTED):  # then all have saved
            lost = ended.incident.rank if is_hung and ended.incident else ended.rank
            is_an_echo = ended.kind in COLLECTIVE_FAILURES
            self._services.rescue(None if is_an_echo else lost, is_hung=is_hung, seconds=self._grace())
        if ended.kind is ExitKind.PREEMPTED:
            self._services.leave(draining_node_ids())
        if not self._spec.reusable:  # else the spares hold what a script imports, and not Ray
            self._runtime_env = self._services.runtime_env(
                group.pythons, self._spec.train_job.run_options.get("worker_runtime_env") or {}
            )

    def _make_ready_again(self, group: WorkerGroup) -> bool:
        """Keep the Ray workers if all of them answer and none is on a host to leave."""
        if not self._spec.reusable or group.is_broken:
            self._suspects |= group.lost_hosts
            return False
        group.reset()
        group.check_health()
        deadline = time.monotonic() + _RESET_SECONDS
        while not (group.is_ready or group.is_broken) and time.monotonic() < deadline:
            group.poll()
        self._suspects |= group.lost_hosts or group.unready_hosts
        preferred = preferred_nodes(self._spec.demand, self._nodes(), self._hosts_to_avoid())
        is_well_placed = {node.id for node in group.nodes.values()} <= {node.id for node in preferred}
        return group.is_ready and not group.is_broken and is_well_placed

    def _hosts_to_avoid(self) -> set[str]:
        return self._suspects | self._coordination.hosts_to_avoid()

    def _nodes(self) -> list[Node]:
        return [node for node in usable_nodes() if node.host not in self._convicted]

    def _start_group(self, avoid: set[str], retries: int = _START_RETRIES) -> WorkerGroup:
        """Start workers, waiting as long as other jobs hold the cluster or an autoscaler may add to it."""
        self._await_room()
        demand = self._spec.demand
        nodes = self._nodes()
        barred = [node for node in usable_nodes() if node.host in self._convicted]
        leaves_hosts_out = len(preferred_nodes(demand, nodes, avoid)) < len(nodes)
        group = self._group = WorkerGroup(self._spec, place(demand, nodes, avoid, barred), self._runtime_env)
        began = time.monotonic()
        next_count = _RECOUNT_SECONDS
        next_warning = _SLOW_START_SECONDS
        while not (group.is_ready or group.is_broken):
            group.poll()
            self._obey_stop()
            waited = time.monotonic() - began
            if waited > next_count:  # Ray lists a dead node as alive for a while
                next_count = waited + _RECOUNT_SECONDS
                if room(demand, self._nodes()) < group.size and not can_grow(demand):
                    self.close()
                    return self._start_group(avoid)
            if waited > next_warning and leaves_hosts_out and has_queue():
                logger.warning(
                    "the other hosts are busy, so the job may use %s again", ", ".join(sorted(avoid))
                )
                self.close()
                return self._start_group(set())
            if waited > next_warning:
                logger.warning("still waiting for Ray to start the workers; other jobs may hold the cluster")
                next_warning = waited + (_SLOW_START_SECONDS if leaves_hosts_out else _REMINDER_SECONDS)
        # Ray may pass a new actor through a dead node that it still lists. That uses up no restart.
        if group.failed_to_start and retries:
            self.close()
            return self._start_group(avoid, retries - 1)
        return group

    def _await_room(self) -> None:
        demand = self._spec.demand
        patience = self._config.node_timeout or self._config.hang_timeout
        if self._spec.is_private and self._convicted:
            patience = 0
        deadline = time.monotonic() + patience
        has_warned = False
        while (fitting := room(demand, self._nodes())) < demand.min_workers and not can_grow(demand):
            shortage = f"cluster has room for {fitting} of {demand.min_workers} workers"
            shortage += f" without {', '.join(sorted(self._convicted))}" if self._convicted else ""
            if time.monotonic() > deadline:
                raise Halted(
                    self._coordination.give_up(f"The {shortage}, and no node joined in {patience:g} s.")
                )
            if not has_warned:
                logger.warning("the %s; waiting up to %g s for another node", shortage, patience)
                has_warned = True
            self._obey_stop()
            time.sleep(0.5)

    def _obey_stop(self, ended: WorkerExit | None = None) -> None:
        if not self._stops:
            return
        if self._stops[0] == signal.SIGINT:
            raise KeyboardInterrupt
        detail = f": {ended.reason}" if ended and ended.kind is ExitKind.PREEMPTED else ""
        raise Preempted(128 + signal.SIGTERM, f"stopped by SIGTERM{detail}")
