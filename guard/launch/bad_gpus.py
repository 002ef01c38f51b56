"""The launcher's answer to an error from a GPU: test it, and have a pod whose GPU is bad replaced."""

import contextlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from guard.launch.exits import ExitKind, WorkerExit
from guard.launch.placement import Node
from guard.launch.pre_stop import end_replaceable_pod
from guard.system.gpu_testing import GpuTest, Verdict, run_gpu_test

logger = logging.getLogger(__name__)

_TEST_SECONDS = 600.0
_END_SECONDS = 30.0
_POLL_SECONDS = 0.5


class Diagnosis(NamedTuple):
    """How an attempt ended, in the light of the tests of its GPUs."""

    ended: WorkerExit
    bad_nodes: tuple[Node, ...] = ()


def diagnose_gpus(
    ended: WorkerExit,
    exits: Collection[WorkerExit],
    nodes: Mapping[int, Node],
    gpus: Mapping[int, Sequence[str]],
    check_for_stop: Callable[[], None],
) -> Diagnosis:
    """Test the GPUs that the attempt's end points to. A bad one explains any error.

    `nodes` and `gpus` are by rank. `check_for_stop` is called during the wait, and may raise.
    """
    suspects = [rank for rank in _suspects(ended, exits) if gpus.get(rank)]
    ranks_by_node = defaultdict(list)
    for rank in suspects:
        ranks_by_node[nodes[rank].id].append(rank)
    calls = {}
    for node_id, ranks in ranks_by_node.items():
        ids = list(dict.fromkeys(gpu for rank in ranks for gpu in gpus[rank]))
        calls[ranks[0]] = _call_on(node_id, _test_here, ids)
    results: dict[int, GpuTest] = _answers(calls, _TEST_SECONDS, check_for_stop)
    failed = [rank for rank, result in results.items() if result.verdict is Verdict.FAILED]
    if not failed:
        if suspects and suspects[0] in results:
            logger.warning("on %s, %s", nodes[suspects[0]].host, results[suspects[0]].finding)
        return Diagnosis(ended)
    for rank in failed:
        logger.warning("leaving %s, where %s", nodes[rank].host, results[rank].finding)
    bad_nodes = tuple(nodes[rank] for rank in failed)
    if ended.kind is ExitKind.HUNG:  # its incident is in the journal already
        return Diagnosis(ended, bad_nodes)
    own = next((other for other in exits if other.rank == failed[0]), ended)
    first_sign = "the script had an error from CUDA." if own.kind is ExitKind.FAILED else own.reason
    reason = f"{results[own.rank].finding}. Before that, {first_sign}"
    return Diagnosis(own.replace(kind=ExitKind.DEVICE_FAILED, reason=reason), bad_nodes)


def replace_pods(nodes: Collection[Node]) -> set[str]:
    """Drain those of the nodes that are the chart's pods, and return their ids. Each ends once it is idle.

    A pod keeps its GPUs for as long as it lives.
    """
    hosts = {node.id: node.host for node in nodes}
    calls = {node_id: _call_on(node_id, end_replaceable_pod) for node_id in hosts}
    answers = _answers(calls, _END_SECONDS, lambda: None)
    ending = {node_id for node_id, is_ending in answers.items() if is_ending}
    for node_id in ending:
        logger.warning("ending the pod %s, so that KubeRay replaces it", hosts[node_id])
    return ending


def _suspects(ended: WorkerExit, exits: Collection[WorkerExit]) -> list[int]:
    """Return the ranks to test, the likeliest first. Each is known to be on a node that still answers."""
    if ended.kind is ExitKind.HUNG:
        hang = ended.incident
        return [hang.rank] if hang and hang.rank is not None and hang.source else []
    if not ended.is_from_gpu:
        return []
    return [ended.rank, *(other.rank for other in exits if other.is_from_gpu and other.rank != ended.rank)]


def _test_here(ids: Sequence[str]) -> GpuTest:
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(ids)}
    if "HIP_VISIBLE_DEVICES" in os.environ:  # it wins on ROCm
        visible["HIP_VISIBLE_DEVICES"] = ",".join(ids)
    return run_gpu_test(os.environ | visible, range(len(ids)))


def _call_on(node_id: str, function: Callable[..., object], *arguments: object) -> Any:
    task: Any = ray.remote(max_calls=1)(function)
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return task.options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote(*arguments)


def _answers(calls: Mapping[Any, Any], seconds: float, between_polls: Callable[[], None]) -> dict[Any, Any]:
    """Return the results that come in time, by the keys of their calls."""
    done: list[Any] = []
    for _ in range(int(seconds / _POLL_SECONDS) if calls else 0):
        done, pending = ray.wait(list(calls.values()), num_returns=len(calls), timeout=_POLL_SECONDS)
        if not pending:
            break
        between_polls()
    answers = {}
    for key, call in calls.items():
        if call in done:
            with contextlib.suppress(RayError):
                answers[key] = ray.get(call)
    return answers
