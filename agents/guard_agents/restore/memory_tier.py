"""Restore points in host memory, within a budget in bytes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from guard.records import Overrides
from guard_agents.model.state_tree import Tree
from guard_agents.restore.tier import RestorePoint, Tier
from guard_agents.tensors.shards import Shard, as_shard, local
from guard_agents.tensors.trees import copy_tree, tensors_in

_MOST_SNAPSHOTS = 8


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A copy of the state in host memory."""

    step: int
    tree: Tree
    size: int


class MemoryTier(Tier):
    """Snapshots in this process, oldest first. Given the same calls, every rank keeps the same steps."""

    is_trusted = True

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.kept: list[Snapshot] = []
        self.lent: Snapshot | None = None
        """Being written to disk, so its memory is neither free nor reusable."""

    def points(self, overrides: Overrides) -> list[RestorePoint]:
        return [RestorePoint(snapshot.step) for snapshot in reversed(self.kept)]

    def read(self, point: RestorePoint, like: Callable[[], Tree]) -> Tree:
        return next(snapshot.tree for snapshot in self.kept if snapshot.step == point.step)

    def on_restore(self, step: int) -> None:
        self.forget_from(step + 1)

    def shrink(self, step: int) -> None:
        """Some rank had no memory for the snapshot of this step, so the budget is what they all held."""
        self.forget_from(step)
        self._budget = sum(snapshot.size for snapshot in self.kept)

    def take(self, step: int, tree: Tree, size: int, horizon: int) -> Snapshot | None:
        """Copy a live tree, if there is room. `size` is the largest of any rank's.

        A snapshot from before step `horizon` is kept for as long as there is room for a second one.
        """
        if size > self._budget - (self.lent.size if self.lent else 0):
            return None
        dropped = [snapshot for snapshot in self.kept if snapshot.step >= step]
        self.forget_from(step)
        while (victim := self._dispensable(step, size, horizon)) is not None:
            self.kept.remove(victim)
            dropped.append(victim)
        reusable = [snapshot.tree for snapshot in dropped if snapshot is not self.lent][-1:]
        spare = _spare_tensors(reusable, tree)
        del dropped, reusable, victim
        self.kept.append(Snapshot(step, host_copy(tree, spare), size))
        return self.kept[-1]

    def _dispensable(self, step: int, size: int, horizon: int) -> Snapshot | None:
        """Prefer to keep the oldest that a rollback could need, and the rest ever denser towards now."""
        if len(self.kept) > 2 and self.kept[2].step <= horizon:
            return self.kept[0]
        held = {*self.kept, self.lent} if self.lent else set(self.kept)
        if (
            len(self.kept) < _MOST_SNAPSHOTS
            and sum(snapshot.size for snapshot in held) + size <= self._budget
        ):
            return None
        steps = [snapshot.step for snapshot in self.kept] + [step]

        def gap_it_would_leave(place: int) -> float:
            if place == 0:
                return 0 if steps[1] <= horizon else float("inf")
            return (steps[place + 1] - steps[place - 1]) / (step - steps[place - 1])

        places = [place for place, snapshot in enumerate(self.kept) if snapshot is not self.lent]
        return self.kept[min(places, key=gap_it_would_leave)] if places else None

    def forget_from(self, step: int) -> None:
        self.kept = [snapshot for snapshot in self.kept if snapshot.step < step]


def size_of(tree: Tree) -> int:
    distinct = {id(tensor): local(tensor) for _, tensor in tensors_in(tree)}
    return sum(tensor.numel() * tensor.element_size() for tensor in distinct.values())


_Spare = dict[tuple[torch.Size, torch.dtype], list[torch.Tensor]]


def _spare_tensors(old: list[Tree], new: Tree) -> _Spare:
    """Memory that is already mapped, and pinned, takes a copy several times faster than fresh memory."""
    wanted = {(local(tensor).shape, tensor.dtype) for _, tensor in tensors_in(new)}
    spare: _Spare = defaultdict(list)
    for tensor in {id(tensor): tensor for _, tensor in tensors_in(old)}.values():
        if tensor.layout is torch.strided and (tensor.shape, tensor.dtype) in wanted:
            spare[tensor.shape, tensor.dtype].append(tensor)
    return spare


@torch.no_grad()
def host_copy(tree: Tree, spare: _Spare | None = None, *, share_host_memory: bool = False) -> Tree:
    """The tree on the CPU, with DTensors as shards. Tied tensors stay tied."""
    copies: dict[int, Any] = {}
    pending: list[tuple[torch.Tensor, torch.Tensor]] = []

    def on_host(source: torch.Tensor) -> torch.Tensor:
        source = source.detach()
        if source.layout is not torch.strided or source.is_quantized:
            return source.to("cpu", copy=True)
        if share_host_memory and source.is_cpu:
            return source
        reusable = spare.get((source.shape, source.dtype)) if spare else None
        target = (
            reusable.pop()
            if reusable
            else torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=source.is_cuda)
        )
        pending.append((target, source))
        return target

    def copied(leaf: torch.Tensor | Shard) -> Any:
        if id(leaf) not in copies:
            part = as_shard(leaf)
            if isinstance(part, Shard):
                copies[id(leaf)] = Shard(on_host(part.values), part.offset, part.full_shape)
            else:
                copies[id(leaf)] = on_host(part)
        return copies[id(leaf)]

    result: Tree = copy_tree(tree, copied)
    _copy_all(pending)
    return result


def _copy_all(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    streams: dict[torch.device, Any] = {}
    for target, source in pairs:
        if not source.is_cuda:
            target.copy_(source)
            continue
        if source.device not in streams:
            streams[source.device] = torch.cuda.Stream(source.device)
            streams[source.device].wait_stream(torch.cuda.current_stream(source.device))
        with torch.cuda.stream(streams[source.device]):
            target.copy_(source, non_blocking=True)
    for stream in streams.values():
        stream.synchronize()
