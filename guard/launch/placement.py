"""Which of the cluster's nodes can take the workers."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import ray

from guard.errors import UsageError
from guard.launch.ray_internals import autoscaler_limits, draining_node_ids


@dataclass(frozen=True)
class Demand:
    """What a job asks of the cluster."""

    min_workers: int
    max_workers: int
    per_worker: Mapping[str, float]
    """The resources that one worker takes. None of the amounts is 0."""


@dataclass(frozen=True)
class Placement:
    """How many workers start, and which nodes they keep off."""

    workers: int
    excluded_node_ids: tuple[str, ...]

    def label_selectors(
        self, requested: dict[str, str] | list[dict[str, str]] | None
    ) -> list[dict[str, str]] | None:
        """Return Ray's label selector for each worker, given those that the user asked for."""
        if not isinstance(requested, list):
            requested = [requested or {}] * self.workers
        exclusion = {}
        if self.excluded_node_ids:
            exclusion["ray.io/node-id"] = f"!in({','.join(self.excluded_node_ids)})"
        selectors = [exclusion | selector for selector in requested[: self.workers]]
        return selectors if any(selectors) else None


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


def room(demand: Demand, nodes: Iterable[Node]) -> int:
    """Return how many workers the nodes could hold if nothing else ran on them."""
    needs = demand.per_worker
    if not needs:
        return demand.max_workers
    return sum(
        min(math.floor(node.resources.get(name, 0) / amount + 1e-9) for name, amount in needs.items())
        for node in nodes
    )


def can_grow(demand: Demand) -> bool:
    """Return whether an autoscaler may add the nodes that are missing."""
    limits = autoscaler_limits()
    return all(
        limits.get(name, 0) >= amount * demand.min_workers for name, amount in demand.per_worker.items()
    )


def has_queue() -> bool:
    """Return whether any group of workers waits for resources, as against being merely slow to start."""
    return any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values())


def offers_gpus(*, is_private: bool) -> bool:
    """Return whether the cluster has a GPU, now or once an autoscaler has added nodes."""
    if ray.cluster_resources().get("GPU"):
        return True
    return not is_private and bool(autoscaler_limits().get("GPU"))


def check_room(demand: Demand, *, is_private: bool, spare_cpus: int = 0) -> None:
    """Raise `UsageError` if the cluster could never hold the job."""
    shortage = _shortage(demand, "this machine" if is_private else "the Ray cluster", spare_cpus)
    if shortage and (is_private or not can_grow(demand)):
        raise UsageError(shortage)


def preferred_nodes(demand: Demand, nodes: Collection[Node], avoid: Collection[str]) -> list[Node]:
    """Return the nodes less the hosts to avoid, or all of them if the job does not fit on the rest."""
    others = [node for node in nodes if node.host not in avoid]
    return others if room(demand, others) >= demand.min_workers else list(nodes)


def place(
    demand: Demand, nodes: Collection[Node], avoid: Collection[str], barred: Collection[Node] = ()
) -> Placement:
    """Fix the number of workers, and keep them on the preferred nodes."""
    preferred = preferred_nodes(demand, nodes, avoid)
    workers = max(demand.min_workers, min(demand.max_workers, room(demand, preferred)))
    return Placement(workers, tuple(node.id for node in (*nodes, *barred) if node not in preferred))


def _shortage(demand: Demand, cluster: str, spare_cpus: int) -> str | None:
    nodes = usable_nodes()
    needs = demand.per_worker
    totals = {name: sum(node.resources.get(name, 0) for node in nodes) for name in (*needs, "CPU")}
    fitting = room(demand, nodes)
    if fitting < demand.min_workers:
        wanted = " and ".join(f"{amount:g} {name}" for name, amount in needs.items())
        offered = " and ".join(f"{totals[name]:g} {name}" for name in needs)
        return (
            f"cannot start {demand.min_workers} workers with {wanted} each: {cluster} offers {offered}, "
            f"which is room for {fitting}"
        )
    if totals["CPU"] - needs.get("CPU", 0) * demand.min_workers < spare_cpus:
        return f"the workers take every CPU of {cluster}, and Ray Data needs one: use fewer workers"
    return None
