"""The launcher's side of the service on each node. They are its Ray actors, and so end when it does."""

import contextlib
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from guard.launch.memory_store import directory_for, newest_whole_state
from guard.launch.node_service import NodeService
from guard.launch.spare_client import service_name, through_spare
from guard.runs.copies import Label

_CALLS_AT_ONCE = 64
_ANSWER_SECONDS = 10.0
_PING_SECONDS = 5.0
_SIZE_SECONDS = 2.0
_CHUNK_SECONDS = 60.0
_TRANSFER_SECONDS = 900.0
_KEYS_OF_THE_SAME_PYTHON = {"env_vars", "working_dir", "py_modules", "config", "excludes"}


@dataclass(frozen=True)
class _Peer:
    actor: Any

    def __call__(self, method: str, *arguments: Any) -> Any:
        seconds = _TRANSFER_SECONDS if method == "send_to" else _CHUNK_SECONDS
        return ray.get(self.actor.call.remote(method, *arguments), timeout=seconds)


class NodeServices:
    """No call raises: a node that does not answer has nothing to offer."""

    def __init__(self, job: str, *, enabled: bool) -> None:
        self.is_available = enabled and sys.platform == "linux"
        self._job = job
        self._actors: dict[str, Any] = {}
        self._in_use: list[str] = []
        self._largest_state = 0

    def prepare(self, nodes: Mapping[int, str]) -> None:
        """Tell each node where its ranks' state is, and who its neighbour is. Call it before a start."""
        if not self.is_available:
            return
        held = self._held()
        in_use = list(dict.fromkeys(nodes.values()))
        for node in self._actors.keys() - (held.keys() & {*in_use, *self._in_use}):
            ray.kill(self._actors.pop(node))
            held.pop(node, None)
        self._in_use = in_use
        for node in in_use:
            self._actors[node] = self._actors.get(node) or self._start(node)
        ranks: dict[str, set[int]] = {node: set() for node in self._actors}
        for rank, node in nodes.items():
            ranks[node].add(rank)
        neighbours = dict(zip(in_use, in_use[1:] + in_use[:1], strict=True)) if len(in_use) > 1 else {}
        peers = ray.put({node: _Peer(actor) for node, actor in self._actors.items()})
        routed = {
            node: actor.route.remote(peers, neighbours.get(node), directory_for(ranks[node], node, held))
            for node, actor in self._actors.items()
        }
        if any(held.values()):  # else they can come up while the workers do their imports
            _answers(routed, _ANSWER_SECONDS)

    def largest_state(self) -> int:
        """Return the most bytes that a rank has had to save, or 0 before the first update."""
        asked = {node: actor.largest_state.remote() for node, actor in self._actors.items()}
        self._largest_state = max([self._largest_state, *_answers(asked, _SIZE_SECONDS).values()])
        return self._largest_state

    def rescue(self, lost: int | None, *, is_hung: bool, seconds: float) -> None:
        """Have the surviving ranks save their state. Ray lists a dead node as alive for a while."""
        in_use = {node: actor for node, actor in self._actors.items() if node in self._in_use}
        calls = {node: actor.rescue.remote(lost, is_hung, seconds) for node, actor in in_use.items()}
        pings = {node: actor.__ray_ready__.remote() for node, actor in self._actors.items()}
        for node in self._actors.keys() - _answers(pings, _PING_SECONDS).keys():
            ray.kill(self._actors.pop(node))
        _answers({node: call for node, call in calls.items() if node in self._actors}, seconds + 1)

    def write_out(self, seconds: float) -> int | None:
        """Save the newest state in the nodes' memory to the run's folder, and return its step, if any."""
        state = newest_whole_state(self._held())
        calls = {
            node: self._actors[node].write_out.remote([label for label in state if state[label] == node])
            for node in set(state.values())
        }
        answers = _answers(calls, seconds)
        if not calls or not all(answers.get(node) for node in calls):
            return None
        return next(iter(state)).moment.step

    def runtime_env(self, pythons: set[str], workers_own: Mapping[str, Any]) -> dict[str, Any]:
        """Return what forks Ray's next processes from the spares, if all use the same Python."""
        keys = {*ray.get_runtime_context().runtime_env, *workers_own}
        if not (self._in_use and pythons == {sys.executable} and keys <= _KEYS_OF_THE_SAME_PYTHON):
            return {}
        return {"py_executable": shlex.join(through_spare(self._job))}

    def leave(self, nodes: set[str]) -> None:
        """End the services on these nodes: a drained node stays up for as long as it has an actor."""
        for node in self._actors.keys() & nodes:
            ray.kill(self._actors.pop(node))

    def close(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])

    def _held(self) -> dict[str, list[Label]]:
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        asked = {node: actor.labels.remote() for node, actor in self._actors.items() if node in alive}
        return _answers(asked, _ANSWER_SECONDS)

    def _start(self, node: str) -> Any:
        service: Any = ray.remote(NodeService)
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        options = service.options(num_cpus=0, max_concurrency=_CALLS_AT_ONCE, scheduling_strategy=there)
        return options.remote(service_name(self._job, node), node)


def _answers(calls: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    done = set(ray.wait(list(calls.values()), num_returns=len(calls), timeout=seconds)[0] if calls else ())
    answers = {}
    for node, call in calls.items():
        with contextlib.suppress(RayError):
            if call in done:
                answers[node] = ray.get(call)
    return answers
