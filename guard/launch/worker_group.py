"""One group of Ray Train workers, from `fit()` until it ends."""

import contextlib
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.train.v2.api.config import ScalingConfig
from ray.train.v2.api.result import Result

from guard.assignment import Assignment
from guard.errors import GuardError
from guard.launch.exits import ExitKind, WorkerExit
from guard.launch.mailbox import Mailbox
from guard.launch.messages import (
    ControllerUp,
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
)
from guard.launch.node_services import NodeServices
from guard.launch.placement import Node, usable_nodes
from guard.launch.ray_trainer import JobSpec, RayTrainer
from guard.launch.sealing import seal

_ABORT_SECONDS = 10.0
_PING_SECONDS = 3.0
_POLL_SECONDS = 0.1


class WorkerGroup:
    """The launcher's handle on one set of Ray Train workers, which may serve several attempts."""

    def __init__(self, spec: JobSpec, scaling: ScalingConfig, runtime_env: dict[str, Any]) -> None:
        """`runtime_env` is for all of the group's processes."""
        self.size: int = scaling.max_workers
        self.exits: dict[int, WorkerExit] = {}
        self.nodes: dict[int, Node] = {}
        self._spec = spec
        self._ready: dict[int, Ready] = {}
        self._actors: dict[int, Any] = {}
        self._lost: set[int] = set()
        self._is_cut_off = False
        self.pythons: set[str] = set()
        self._controller: Any = None
        self._mailbox = Mailbox(self.size, runtime_env)
        self._fit: Future[Result] = Future()
        # On a thread, because `fit` blocks, and on the main one it would turn Ctrl-C into exit code 0.
        trainer = RayTrainer(spec, scaling, self._mailbox, runtime_env)
        threading.Thread(target=self._run, args=(trainer,), daemon=True).start()

    @property
    def is_ready(self) -> bool:
        return len(self._ready) == self.size

    @property
    def is_broken(self) -> bool:
        """A Ray actor itself is gone, so the group can make no further attempt."""
        return bool(self._lost) or self._is_cut_off

    @property
    def lost_hosts(self) -> set[str]:
        return {node.host for rank, node in self.nodes.items() if rank in self._lost}

    @property
    def unready_hosts(self) -> set[str]:
        return {node.host for rank, node in self.nodes.items() if rank not in self._ready}

    def poll(self) -> None:
        """Take in what has happened, waiting a moment if nothing has."""
        self._collect()
        if self._fit.done() and not self._is_cut_off and (failure := self._fit.exception()):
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
        store = self._ready[0].store
        assert store is not None
        public = dict(variables)
        sealed: tuple[bytes, ...] = ()
        if token := public.get("GUARD_TOKEN"):
            del public["GUARD_TOKEN"]
            sealed = tuple(seal(token, self._ready[rank].public_key) for rank in range(self.size))
        self.exits, self._ready = {}, {}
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

    def finish(self) -> Result:
        self._mailbox.order(Shutdown())
        return self._fit.result()

    def shutdown(self) -> None:
        """End the group, whatever state it is in, and free its resources."""
        while not self._fit.done() and self._controller is None:
            self._collect()
        if not self._fit.done():
            self._order(Release())
            self._controller.abort.remote()
            for actor in self._actors.values():
                ray.kill(actor)  # or Ray Train waits for a frozen one
            # A controller that still waits for its workers cannot answer.
            if wait([self._fit], timeout=_ABORT_SECONDS if self._actors else 1).not_done:
                ray.kill(self._controller)
                wait([self._fit], timeout=_ABORT_SECONDS)
        self._mailbox.close()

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
                case ControllerUp():
                    self._controller = event.actor
                case Ending():
                    self.check_health()
                    if not self._lost:
                        self._order(Release())

    def _run(self, trainer: Any) -> None:
        try:
            self._fit.set_result(trainer.fit())
        except BaseException as error:
            self._fit.set_exception(error)

    def _note_lost(self, rank: int, reason: str) -> None:
        self._lost.add(rank)
        self.exits.setdefault(rank, WorkerExit(rank=rank, kind=ExitKind.LOST, reason=reason))

    def _note_cut_off(self, reason: str) -> None:
        self._is_cut_off = True
        for rank in range(self.size):
            self.exits.setdefault(rank, WorkerExit(rank=rank, kind=ExitKind.DISCONNECTED, reason=reason))

    def _note_failure(self, failure: BaseException) -> None:
        """Workers catch the user's errors, so Ray Train gives a group up only for its own reasons."""
        if isinstance(failure, RayActorError):
            self._note_cut_off("Ray Train's controller died")
            return
        errors = getattr(failure, "worker_failures", {})
        dead = [rank for rank, error in errors.items() if hasattr(error, "health_check_failure")]
        if not dead:
            self._collect()  # a dead mailbox fails every worker
        if not (dead or self._is_cut_off):
            raise GuardError(f"Ray Train failed: {failure}") from failure
        for rank in dead:
            self._note_lost(rank, "its Ray worker or its node died")
