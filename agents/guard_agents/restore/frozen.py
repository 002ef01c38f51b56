"""Tells which of the models' tensors do not change, so that restore points can share one copy of them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from guard_agents.model.state_tree import Tree
from guard_agents.model.watched import SMALL_ELEMENTS, Watched, parameters_of
from guard_agents.restore.host_copy import held_tensors, is_strided
from guard_agents.tensors.fingerprint import fingerprints

_CHANGES_IN_A_ROW = 2
"""After that many, a tensor counts as trained, as the weights of an EMA model should."""


class Version(NamedTuple):
    """One value of a frozen tensor."""

    key: str
    place: int
    """Among the tensors under that key. A quantized weight has several."""
    shape: torch.Size
    dtype: torch.dtype
    fingerprint: int


class FrozenTensors:
    """Goes by the bits, since a write through `.data` or NumPy leaves no other trace."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._last: dict[tuple[str, int], Version] = {}
        self._changes = Counter[str]()
        self.keys: set[str] = set()
        """As of the last `versions`, as `MODEL/KEY`."""

    def versions(self, tree: Tree) -> dict[int, Version]:
        """Of a live tree, by each tensor's id."""
        found = {
            id(tensor): (key, place, tensor)
            for key, value in reversed(list(self._untrained(tree)))  # a tied one goes by its first key
            for place, tensor in enumerate(filter(is_strided, held_tensors(value).values()))
        }
        prints = fingerprints(tensor for *_, tensor in found.values())
        versions = {
            id(tensor): Version(key, place, tensor.shape, tensor.dtype, fingerprint)
            for (key, place, tensor), fingerprint in zip(found.values(), prints, strict=True)
        }
        changed = {each.key for each in versions.values() if self._last.get(each[:2], each) != each}
        self._last = {(each.key, each.place): each for each in versions.values()}
        for key in {each.key for each in versions.values()}:
            self._changes[key] = self._changes[key] + 1 if key in changed else 0
        self.keys = {key for key, _ in self._last if self._changes[key] < _CHANGES_IN_A_ROW}
        return {identity: each for identity, each in versions.items() if each.key in self.keys}

    def _untrained(self, tree: Tree) -> Iterator[tuple[str, Any]]:
        watched = self._watched
        optimized = {id(p) for optimizer in watched.optimizers.values() for p in parameters_of(optimizer)}
        for name, state in tree["models"].items():
            for key, value in ((f"{name}/{key}", value) for key, value in state.items()):
                tensor = value if isinstance(value, torch.Tensor) else watched.parameters.get(key)
                if tensor is not None and tensor.requires_grad and (id(tensor) in optimized or not optimized):
                    continue
                is_statistic = (
                    key in watched.buffer_slots and tensor is not None and tensor.numel() <= SMALL_ELEMENTS
                )
                if not is_statistic and self._changes[key] < _CHANGES_IN_A_ROW:
                    yield key, value
