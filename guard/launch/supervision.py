"""The launcher's loop: start the workers, see how they end, and start them again where that can help."""

import contextlib
import logging
import signal
import time
from collections.abc import Sequence

import ray
from ray.train.v2.api.result import Result

from guard.assignment import Assignment
from guard.config import GuardConfig, load_config
from guard.errors import GuardError, Halted, Preempted, UsageError
from guard.launch.attempt import Attempt
from guard.launch.coordination import Coordination, coordinate
from guard.launch.crew import Crew, Plan
from guard.launch.endings import Ending, How, WorkerFailed, origin
from guard.launch.placement import can_grow, check_room, place, preferred_nodes, room, usable_nodes
from guard.launch.stop_requests import stop_requests
from guard.records import Action

logger = logging.getLogger(__name__)

_CLEAR_SECONDS = 30.0  # a large process takes a while to die
_PATIENCE_SECONDS = 60.0
_RECOUNT_SECONDS = 2.0
_START_SECONDS = 1800.0


def supervise(plan: Plan, assignment: Assignment) -> Result:
    reads_data = bool(plan.trainer_arguments.get("datasets"))
    check_room(plan.scaling, is_private=plan.is_private, spare_cpus=int(reads_data))
    config = load_config(assignment.config)
    host = None if plan.is_private else ray.util.get_node_ip_address()
    with (
        stop_requests() as stops,
        coordinate(assignment, config, host) as coordination,
        contextlib.closing(_Job(plan, config, coordination, stops)) as job,
    ):
        return job.run(assignment)


class _Job:
    def __init__(
        self, plan: Plan, config: GuardConfig, coordination: Coordination, stops: Sequence[int]
    ) -> None:
        self._plan = plan
        self._config = config
        self._coordination = coordination
        self._stops = stops
        self._crew: Crew | None = None
        self._unreachable: set[str] = set()

    def run(self, assignment: Assignment) -> Result:
        while True:
            crew = self._crew or self._gather_crew()
            if crew.is_broken:  # a node went away during the start
                ending = origin(crew.endings.values())
            else:
                crew.start(
                    assignment.replace(attempt=self._coordination.attempt), self._coordination.variables
                )
                ending = Attempt(crew, self._coordination, self._stops, self._config.preemption_grace).watch()
            if ending.how is How.FINISHED:
                return crew.finish()
            self._obey_stop(ending)
            self._allow_restart(ending, crew)
            self._coordination.attempt += 1
            if not self._make_ready_again(crew):
                self.close()

    def close(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.disband()

    def _allow_restart(self, ending: Ending, crew: Crew) -> None:
        """Raise unless new workers are the answer to this ending."""
        incident = ending.incident
        if ending.how is How.MISUSED:
            raise UsageError(ending.reason)
        if ending.how is How.FAILED:
            raise WorkerFailed(ending)
        if ending.how is How.LOST:
            node = crew.nodes.get(ending.rank)
            incident = self._coordination.worker_lost(ending.rank, node.host if node else None, ending.reason)
        if ending.how is How.DISCONNECTED:  # no rank ended first, so none is to blame
            incident = self._coordination.worker_lost(
                None, None, f"{ending.reason}\n{ending.traceback[-4000:]}"
            )
        if incident and (ending.how is How.HALTED or Action.RESTART not in incident.actions):
            raise Halted(incident)
        if ending.how is How.RESTART_REQUESTED:  # rank 0 has told the incident
            logger.warning("restarting the workers to apply the remedy")
        else:
            logger.warning("restarting the workers: %s", incident.message if incident else ending.reason)

    def _make_ready_again(self, crew: Crew) -> bool:
        """Keep the Ray workers if all of them answer and none is on a host to leave."""
        if not self._plan.reusable or crew.is_broken:
            self._unreachable = crew.lost_hosts
            return False
        crew.clear()
        crew.roll_call()
        deadline = time.monotonic() + _CLEAR_SECONDS
        while not (crew.is_ready or crew.is_broken) and time.monotonic() < deadline:
            crew.listen()
        self._unreachable = crew.lost_hosts or crew.unready_hosts
        preferred = preferred_nodes(self._plan.scaling, usable_nodes(), self._coordination.hosts_to_avoid())
        is_well_placed = {node.id for node in crew.nodes.values()} <= {node.id for node in preferred}
        return crew.is_ready and not crew.is_broken and is_well_placed

    def _gather_crew(self) -> Crew:
        self._await_room()
        avoid = self._unreachable | self._coordination.hosts_to_avoid()
        crew = self._crew = Crew(self._plan, place(self._plan.scaling, usable_nodes(), avoid))
        began, next_count, has_warned = time.monotonic(), _RECOUNT_SECONDS, False
        while not (crew.is_ready or crew.is_broken):
            crew.listen()
            self._obey_stop()
            waited = time.monotonic() - began
            if waited > next_count:  # Ray lists a dead node as alive for a while
                next_count = waited + _RECOUNT_SECONDS
                if room(self._plan.scaling, usable_nodes()) < crew.size and not can_grow(self._plan.scaling):
                    self.close()
                    return self._gather_crew()
            if waited > _START_SECONDS:
                raise GuardError(f"Ray did not start {crew.size} workers in {_START_SECONDS / 60:g} minutes")
            if waited > _PATIENCE_SECONDS and not has_warned:
                logger.warning("still waiting for Ray to start the workers; other jobs may hold the cluster")
                has_warned = True
        return crew

    def _await_room(self) -> None:
        scaling, patience = self._plan.scaling, self._config.hang_timeout
        deadline, has_warned = time.monotonic() + patience, False
        while (fitting := room(scaling, usable_nodes())) < scaling.min_workers and not can_grow(scaling):
            shortage = f"cluster has room for {fitting} of {scaling.min_workers} workers"
            if time.monotonic() > deadline:
                raise Halted(
                    self._coordination.give_up(f"The {shortage}, and no node joined in {patience:g} s.")
                )
            if not has_warned:
                logger.warning("the %s; waiting up to %g s for another node", shortage, patience)
                has_warned = True
            self._obey_stop()
            time.sleep(0.5)

    def _obey_stop(self, ending: Ending | None = None) -> None:
        if not self._stops:
            return
        if self._stops[0] == signal.SIGINT:
            raise KeyboardInterrupt
        detail = f": {ending.reason}" if ending and ending.how is How.PREEMPTED else ""
        raise Preempted(128 + signal.SIGTERM, f"stopped by SIGTERM{detail}")
