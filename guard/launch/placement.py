"""Which of the cluster's nodes can take the workers."""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import ray
from ray._private.state import state as cluster_state
from ray.train.v2.api.config import ScalingConfig

from guard.errors import UsageError


@dataclass(frozen=True)
class Node:
    """A live Ray node, under a host name that no other node has."""

    id: str
    host: str
    resources: Mapping[str, float]


def usable_nodes() -> list[Node]:
    draining = draining_node_ids()
    nodes = ray.nodes()
    namesakes = Counter(node["NodeManagerHostname"] for node in nodes if node["Alive"])

    def host(name: str, id: str) -> str:
        return name if namesakes[name] == 1 else f"{name}/{id[:6]}"

    return [
        Node(node["NodeID"], host(node["NodeManagerHostname"], node["NodeID"]), node["Resources"])
        for node in nodes
        if node["Alive"] and node["NodeID"] not in draining
    ]


def draining_node_ids() -> set[str]:
    """Nodes that Ray knows are about to be taken away."""
    return set(cluster_state.get_draining_nodes())


def room(scaling: ScalingConfig, nodes: Iterable[Node]) -> int:
    """How many workers the nodes could hold if nothing else ran on them."""
    needs = _needs(scaling)
    if not needs:
        return int(scaling.max_workers)
    return sum(
        min(math.floor(node.resources.get(name, 0) / amount + 1e-9) for name, amount in needs.items())
        for node in nodes
    )


def can_grow(scaling: ScalingConfig) -> bool:
    """Whether an autoscaler may add the nodes that are missing."""
    limits = cluster_state.get_max_resources_from_cluster_config() or {}
    return all(
        limits.get(name, 0) >= amount * scaling.min_workers for name, amount in _needs(scaling).items()
    )


def has_queue() -> bool:
    """Whether any group of workers waits for resources, as against being merely slow to start."""
    return any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values())


def offers_gpus() -> bool:
    """Now, or once an autoscaler has added nodes."""
    limits = cluster_state.get_max_resources_from_cluster_config() or {}
    return bool(ray.cluster_resources().get("GPU") or limits.get("GPU"))


def check_room(scaling: ScalingConfig, *, is_private: bool, spare_cpus: int = 0) -> None:
    nodes = usable_nodes()
    place = "this machine" if is_private else "the Ray cluster"
    totals = {name: sum(node.resources.get(name, 0) for node in nodes) for name in (*_needs(scaling), "CPU")}
    fitting = room(scaling, nodes)
    if not is_private and can_grow(scaling):
        return
    if fitting < scaling.min_workers:
        each = " and ".join(f"{amount:g} {name}" for name, amount in _needs(scaling).items())
        has = " and ".join(f"{totals[name]:g} {name}" for name in _needs(scaling))
        raise UsageError(
            f"cannot start {scaling.min_workers} workers with {each} each: {place} offers {has}, "
            f"which is room for {fitting}"
        )
    if totals["CPU"] - _needs(scaling).get("CPU", 0) * scaling.min_workers < spare_cpus:
        raise UsageError(f"the workers take every CPU of {place}, and Ray Data needs one: use fewer workers")


def preferred_nodes(scaling: ScalingConfig, nodes: Collection[Node], avoid: Collection[str]) -> list[Node]:
    """The nodes less the hosts to avoid, if those that are left have room."""
    others = [node for node in nodes if node.host not in avoid]
    return others if room(scaling, others) >= scaling.min_workers else list(nodes)


def place(
    scaling: ScalingConfig, nodes: Collection[Node], avoid: Collection[str], barred: Collection[Node] = ()
) -> ScalingConfig:
    """Fix the number of workers, and keep them on the preferred nodes."""
    others = preferred_nodes(scaling, nodes, avoid)
    workers = max(scaling.min_workers, min(scaling.max_workers, room(scaling, others)))
    selectors = scaling.label_selector
    if not isinstance(selectors, list):
        selectors = [selectors or {}] * workers
    if excluded := [node.id for node in (*nodes, *barred) if node not in others]:
        selectors = [{"ray.io/node-id": f"!in({','.join(excluded)})"} | selector for selector in selectors]
    return dataclasses.replace(
        scaling, num_workers=workers, label_selector=selectors[:workers] if any(selectors) else None
    )


def _needs(scaling: ScalingConfig) -> dict[str, float]:
    return {name: total / scaling.max_workers for name, total in scaling.total_resources.items() if total}
