"""Copies tensors to host memory, which is pinned for those of a GPU."""

import contextlib
import itertools
import mmap
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from guard_agents.model.state_tree import Tree
from guard_agents.restore.pinned_memory import pinned
from guard_agents.tensors.shards import Shard, as_shard, local
from guard_agents.tensors.trees import copy_tree, same, tensors_in

Copies = dict[int, torch.Tensor]
"""Tensors on the host, by the id of the live tensor."""

_ALIGNMENT = 512
_WORTH_OWN_PAGES = 1 << 16
_MADV_WIPEONFORK = 18
_MADV_POPULATE_WRITE = 23
"""Linux has had these since 4.14 and 5.14, and Python has no names for them."""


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
    for device in {each.device for each in strided if each.is_cuda}:
        to_pin = [each for each in strided if each.device == device and id(each) not in copies]
        copies |= zip(map(id, to_pin), _pinned_like(to_pin, device), strict=True)
    for each in strided:
        if id(each) not in copies:
            copies[id(each)] = _empty_like(each)
    copy_all((copies[id(each)], each) for each in strided)
    return copies | {id(each): each.detach().to("cpu", copy=True) for each in sources if not is_strided(each)}


def _empty_like(like: torch.Tensor) -> torch.Tensor:
    if bytes_of(like) < _WORTH_OWN_PAGES:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    return view_like(like, _fresh_pages(bytes_of(like)), 0)


def _pinned_like(likes: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Make empty tensors in one block, since the driver is slow to pin many small ones."""
    if not likes:
        return []
    *offsets, size = itertools.accumulate(map(aligned_size, likes), initial=0)
    block = pinned(_fresh_pages(max(size, 1)), device)
    return [view_like(like, block, offset) for like, offset in zip(likes, offsets, strict=True)]


def _fresh_pages(size: int) -> torch.Tensor:
    """Make bytes that go back to the system when they are dropped, which those of malloc may not."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            pages.madvise(_MADV_WIPEONFORK)  # or a loader's forked workers would keep it alive
        # A fault for each small page takes five times as long as the copy. An older kernel refuses these.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        with contextlib.suppress(OSError):
            pages.madvise(_MADV_POPULATE_WRITE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def aligned_size(tensor: torch.Tensor) -> int:
    return bytes_of(tensor) + -bytes_of(tensor) % _ALIGNMENT


def view_like(like: torch.Tensor, block: torch.Tensor, offset: int) -> torch.Tensor:
    return block[offset : offset + bytes_of(like)].view(like.dtype).view(like.shape)


@torch.no_grad()
def copy_all(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy to the first tensor of each pair from the second, with one wait for a GPU if all are pinned.

    The copies go on the current stream. torch hands out others from a pool, which holds NCCL's stream too.
    """
    gpus = set()
    for target, source in pairs:
        target.copy_(source.detach(), non_blocking=source.is_cuda)
        if source.is_cuda:
            gpus.add(source.device)
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()
