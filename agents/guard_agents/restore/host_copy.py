"""Copies tensors to host memory, which is pinned for those of a GPU."""

import contextlib
import mmap
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from guard_agents.model.state_tree import Tree
from guard_agents.tensors.shards import Shard, as_shard, local
from guard_agents.tensors.trees import copy_tree, same, tensors_in

Copies = dict[int, torch.Tensor]
"""Tensors on the host, by the id of the live tensor."""

_ALIGNMENT = 512
_LARGEST_BLOCK = 1 << 32
_WORTH_OWN_PAGES = 1 << 16
_MADV_WIPEONFORK = 18
"""Linux has had it since 4.14, and Python has no name for it."""


def held_tensors(tree: Any) -> dict[int, torch.Tensor]:
    """By id, this rank's part of each tensor."""
    found: dict[int, torch.Tensor] = {}

    def note(leaf: torch.Tensor | Shard) -> None:
        tensor = leaf.values if isinstance(leaf, Shard) else local(leaf)
        found[id(tensor)] = tensor

    copy_tree(tree, note, same)
    return found


def size_of(tree: Any) -> int:
    return sum({id(tensor): bytes_of(local(tensor)) for _, tensor in list(tensors_in(tree))}.values())


def bytes_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


@torch.no_grad()
def host_copy(tree: Tree, made: Copies | None = None) -> Tree:
    """The tree on the CPU, with DTensors as shards. Tied tensors stay tied. `made` are not copied again."""
    held, copies = held_tensors(tree), dict(made or {})
    copies |= copy_to_host([each for key, each in held.items() if key not in copies])

    def copied(leaf: torch.Tensor | Shard) -> Any:
        part = as_shard(leaf)
        source = part.values if isinstance(part, Shard) else part
        # A mapping may make its tensors anew each time that it is read.
        copy = (copies if id(source) in held else copy_to_host([source]))[id(source)]
        return Shard(copy, part.offset, part.full_shape) if isinstance(part, Shard) else copy

    result: Tree = copy_tree(tree, copied)
    return result


def uncopied(tree: Tree) -> Tree:
    """As `host_copy`, but its dense tensors are the live ones, wherever they are."""
    return host_copy(
        tree, {key: each.detach() for key, each in held_tensors(tree).items() if is_strided(each)}
    )


@torch.no_grad()
def copy_to_host(sources: Sequence[torch.Tensor], spare: list[torch.Tensor] | None = None) -> Copies:
    """It empties `spare`. Memory that is mapped takes a copy several times faster than fresh memory."""
    free = defaultdict(list)
    while spare:
        free[spare[-1].shape, spare[-1].dtype].append(spare.pop())
    strided = [each for each in sources if is_strided(each)]
    copies = {id(each): fit.pop() for each in strided if (fit := free[each.shape, each.dtype])}
    free.clear()
    to_pin = [each for each in strided if each.is_cuda and id(each) not in copies]
    copies |= zip(map(id, to_pin), in_blocks(to_pin, pinned=True), strict=True)
    for each in strided:
        if id(each) not in copies:
            copies[id(each)] = _empty_like(each)
    copy_all((copies[id(each)], each) for each in strided)
    return copies | {id(each): each.detach().to("cpu", copy=True) for each in sources if not is_strided(each)}


def _empty_like(like: torch.Tensor) -> torch.Tensor:
    """Make a tensor whose memory goes back to the system when it is dropped, which that of malloc may not."""
    if bytes_of(like) < _WORTH_OWN_PAGES:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    pages = mmap.mmap(-1, bytes_of(like), flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            pages.madvise(_MADV_WIPEONFORK)  # or a loader's forked workers would keep it alive
    return torch.frombuffer(pages, dtype=torch.uint8).view(like.dtype).view(like.shape)


def release_pinned_memory() -> None:
    """Give back the pinned blocks that no tensor uses. torch keeps them for reuse until it is asked."""
    if torch.cuda.is_initialized() and hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()


def in_blocks(likes: Sequence[torch.Tensor], *, pinned: bool) -> list[torch.Tensor]:
    """Empty tensors, in blocks whose sizes are powers of two, to which torch rounds pinned memory up."""
    made: dict[int, torch.Tensor] = {}
    waiting = sorted(likes, key=bytes_of, reverse=True)
    while waiting:
        largest, total = aligned_size(waiting[0]), sum(map(aligned_size, waiting))
        size = max(1 << (largest - 1).bit_length(), min(1 << total.bit_length() >> 1, _LARGEST_BLOCK))
        block, used = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned), 0
        for like in waiting:
            if used + aligned_size(like) <= size:
                made[id(like)] = view_like(like, block, used)
                used += aligned_size(like)
        waiting = [like for like in waiting if id(like) not in made]
    return [made[id(like)] for like in likes]


def aligned_size(tensor: torch.Tensor) -> int:
    return bytes_of(tensor) + -bytes_of(tensor) % _ALIGNMENT


def view_like(like: torch.Tensor, block: torch.Tensor, offset: int) -> torch.Tensor:
    return block[offset : offset + bytes_of(like)].view(like.dtype).view(like.shape)


@torch.no_grad()
def copy_all(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Each pair is a target and its source."""
    streams: dict[torch.device, Any] = {}
    for target, source in pairs:
        if not source.is_cuda:
            target.copy_(source.detach())
            continue
        if source.device not in streams:
            streams[source.device] = torch.cuda.Stream(source.device)
            streams[source.device].wait_stream(torch.cuda.current_stream(source.device))
        with torch.cuda.stream(streams[source.device]):
            target.copy_(source.detach(), non_blocking=True)
    for stream in streams.values():
        stream.synchronize()
