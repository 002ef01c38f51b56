"""One group of Ray Train workers, from `fit()` until it ends."""

import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from guard.errors import GuardError
from guard.launch.exits import ExitKind, WorkerExit
from guard.launch.job_spec import FitFailed, JobSpec
from guard.launch.mailbox import Mailbox
from guard.launch.messages import (
    Ending,
    Exited,
    Order,
    Output,
    Ready,
    Release,
    Reset,
    Shutdown,
    Signal,
    Start,
    Unusable,
)
from guard.launch.node_services import NodeServices
from guard.launch.placement import Node, Placement, usable_nodes
from guard.launch.ray_trainer import fit
from guard.launch.sealing import seal
from guard.runs.assignment import Assignment

_ABORT_SECONDS = 10.0
_PING_SECONDS = 3.0
_POLL_SECONDS = 0.1
_TRAIN_DEFAULTS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the launcher watches for drained nodes itself
}
_TRAIN_PREFIXES = ("RAY_TRAIN_", "RAY_CHDIR_", "RAY_WARN_", "TRAIN_ENABLE_")
"""Ray Train reads these variables in the process that calls `fit()`."""


class WorkerGroup:
    """The launcher's handle on one set of Ray Train workers, which may serve several attempts."""

    def __init__(self, spec: JobSpec, placement: Placement, runtime_env: dict[str, Any]) -> None:
        """`runtime_env` is for all of the group's processes."""
        self.size = placement.workers
        self.exits: dict[int, WorkerExit] = {}
        self.nodes: dict[int, Node] = {}
        self.gpus: dict[int, tuple[str, ...]] = {}
        """By rank: the ids that Ray gave it on its node."""
        self._spec = spec
        self._ready: dict[int, Ready] = {}
        self._actors: dict[int, Any] = {}
        self._lost: set[int] = set()
        self._is_cut_off = False
        self.pythons: set[str] = set()
        self._placement_group: Any = None
        self._mailbox = Mailbox(self.size, runtime_env)
        task = ray.remote(max_calls=1)(fit).options(
            num_cpus=0,
            num_returns=2,
            max_retries=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=False
            ),
            runtime_env={"env_vars": _train_variables(), **runtime_env},
        )
        outputs: Any = task.remote(spec.train_job, placement, self._mailbox)
        self._failure, self._result = outputs

    @property
    def is_ready(self) -> bool:
        return len(self._ready) == self.size

    @property
    def is_broken(self) -> bool:
        """A Ray actor itself is gone, so the group can make no further attempt."""
        return bool(self._lost) or self._is_cut_off

    @property
    def failed_to_start(self) -> bool:
        """The mailbox or the controller died before any worker had come up."""
        return self._is_cut_off and not self._actors

    @property
    def lost_hosts(self) -> set[str]:
        return {node.host for rank, node in self.nodes.items() if rank in self._lost}

    @property
    def unready_hosts(self) -> set[str]:
        return {node.host for rank, node in self.nodes.items() if rank not in self._ready}

    def poll(self) -> None:
        """Take in what has happened, waiting a moment if nothing has."""
        self._collect()
        if self._is_cut_off or not self._has_fit_ended():
            return
        failure = self._await_failure()
        if failure:
            self._note_failure(failure)

    def start(self, assignment: Assignment, variables: Mapping[str, str], services: NodeServices) -> None:
        known = {node.id: node for node in usable_nodes()}
        self.nodes = {
            rank: known.get(ready.node_id) or Node(ready.node_id, ready.node_id[:6], {})
            for rank, ready in self._ready.items()
        }
        hosts = tuple(self.nodes[rank].host for rank in range(self.size))
        node_count = len({ready.node_rank for ready in self._ready.values()})
        gpus = tuple(self._ready[rank].gpus for rank in range(self.size))
        self.gpus = dict(enumerate(gpus))
        store = self._ready[0].store
        assert store is not None
        public = dict(variables)
        sealed: tuple[bytes, ...] = ()
        token = public.get("GUARD_TOKEN")
        if token:
            del public["GUARD_TOKEN"]
            sealed = tuple(seal(token, self._ready[rank].public_key) for rank in range(self.size))
        self.exits = {}
        self._ready = {}
        services.prepare({rank: node.id for rank, node in self.nodes.items()})
        self._order(Start(assignment, public, store, hosts, gpus, node_count, services.is_available, sealed))

    def signal(self, number: int) -> None:
        self._order(Signal(number))

    def reset(self) -> None:
        """Kill the attempt's processes. The workers become ready again."""
        self._order(Reset())

    def check_health(self) -> None:
        """Count as lost the ranks whose Ray worker is dead, frozen or cut off. Ray takes longer to notice."""
        pings = {actor.__ray_ready__.remote(): rank for rank, actor in self._actors.items()}
        answers, _ = ray.wait(list(pings), num_returns=len(pings), timeout=_PING_SECONDS)
        for answer in answers:
            with contextlib.suppress(RayError):
                ray.get(answer)
                del pings[answer]
        for rank in pings.values():
            self._note_lost(rank, "its Ray worker or its node stopped answering")

    def finish(self) -> Any:
        """Let the workers return, and return Ray's reference to Ray Train's `Result`."""
        self._mailbox.order(Shutdown())
        failure = self._await_failure()
        if failure:
            raise GuardError(f"Ray Train failed: {failure.reason}")
        return self._result

    def shutdown(self) -> None:
        """End the group, whatever state it is in, and free its resources."""
        if not self._has_fit_ended():
            self._abort()
        if self._placement_group:  # a controller that died has left it behind
            ray.util.remove_placement_group(self._placement_group)
        self._mailbox.close()

    def _abort(self) -> None:
        self._order(Release())
        ray.cancel(self._failure, recursive=False)
        for rank, actor in self._actors.items():
            if rank in self._lost or rank not in self.exits:
                ray.kill(actor)  # it may be frozen, and Ray Train would wait for it
        # A controller that still waits for its workers cannot answer. It is left to end by itself, since
        # nobody else could withdraw its request for resources.
        if self._actors and not self._has_fit_ended(within=_ABORT_SECONDS):
            ray.cancel(self._failure, force=True)
            self._has_fit_ended(within=_ABORT_SECONDS)

    def _has_fit_ended(self, within: float = 0) -> bool:
        ended, _ = ray.wait([self._failure], timeout=within)
        return bool(ended)

    def _await_failure(self) -> FitFailed | None:
        """Wait for `fit()` to end, and return why it failed, if it did."""
        try:
            failure: FitFailed | None = ray.get(self._failure)
        except WorkerCrashedError:
            return FitFailed("the process that holds Ray Train's controller died", is_controller_dead=True)
        except RayError as error:
            return FitFailed(str(error))
        return failure

    def _order(self, order: Order) -> None:
        with contextlib.suppress(RayActorError):  # the next poll finds that out
            self._mailbox.order(order)

    def _collect(self) -> None:
        try:
            events = self._mailbox.collect(timeout=_POLL_SECONDS)
        except RayActorError:
            self._note_cut_off("the Ray actor that links the launcher to its workers died")
            time.sleep(_POLL_SECONDS)
            return
        for event in events:
            match event:
                case Output():
                    self._spec.on_output(event)
                case Exited():
                    self.exits.setdefault(event.exit.rank, event.exit)
                case Ready():
                    self._ready[event.rank] = event
                    self._actors[event.rank] = event.actor
                    self.pythons.add(event.python)
                    self._placement_group = event.placement_group
                case Unusable():
                    raise GuardError(f"a Ray Train worker failed:\n{event.traceback}")
                case Ending():
                    self.check_health()
                    if not self._lost:
                        self._order(Release())

    def _note_lost(self, rank: int, reason: str) -> None:
        self._lost.add(rank)
        self.exits.setdefault(rank, WorkerExit(rank=rank, kind=ExitKind.LOST, reason=reason))

    def _note_cut_off(self, reason: str) -> None:
        self._is_cut_off = True
        for rank in range(self.size):
            self.exits.setdefault(rank, WorkerExit(rank=rank, kind=ExitKind.DISCONNECTED, reason=reason))

    def _note_failure(self, failure: FitFailed) -> None:
        """Workers report their errors themselves, so one that only Ray Train saw fail has died."""
        if failure.is_controller_dead:
            self._note_cut_off(failure.reason)
            return
        self._collect()  # a dead mailbox fails every worker
        if self._is_cut_off:
            return
        if not failure.failed_ranks:
            raise GuardError(f"Ray Train failed: {failure.reason}")
        for rank in failure.failed_ranks:
            self._note_lost(rank, "its Ray worker or its node died")


def _train_variables() -> dict[str, str]:
    users = {name: value for name, value in os.environ.items() if name.startswith(_TRAIN_PREFIXES)}
    return _TRAIN_DEFAULTS | users | {"RAY_TRAIN_V2_ENABLED": "1"}
