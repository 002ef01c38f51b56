"""Splits a rank's state in two: the model, which replicas have alike, and the little that is its own."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from guard_agents.failover.packing import Packer, unpack
from guard_agents.model.state_tree import Tree, group_settings
from guard_agents.model.watched import SMALL_ELEMENTS, Watched
from guard_agents.restore.run_state import RunState
from guard_agents.step.undo import is_light
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.shards import Shard, as_shard
from guard_agents.tensors.trees import copy_tree, flatten_all, same, tensors_in
from guard_agents.torch_internals.tensors import versions

Own = dict[str, bytes]
"""What is a rank's own, packed entry by entry, so that ranks and moments can be compared."""


class StateParts:
    """The own part is generators, small buffers, schedulers and the place in the data."""

    def __init__(self, watched: Watched, state: RunState) -> None:
        self._watched = watched
        self._state = state
        self._packer = Packer()
        self._light: list[str] = []

    @property
    def reads_device(self) -> bool:
        """Whether the own part has tensors on an accelerator, for which the host has to wait."""
        return self._packer.has_read_device

    def reassess(self) -> None:
        self._light = [name for name, thing in self._watched.others.items() if is_light(thing)]

    def own(self, *, is_early: bool = False) -> Own:
        """An early one leaves out what follows from the averaged gradients alone."""
        watched = self._watched
        entries = {f"run/{name}": value for name, value in self._state.rank_entries().items()}
        entries["buffers/"] = self._small_buffers()
        objects = {name: watched.others[name] for name in self._light} | ({} if is_early else watched.scalers)
        entries |= {f"objects/{name}": flatten_all(each.state_dict()) for name, each in objects.items()}
        if not is_early:
            entries |= {
                f"optimizers/{name}": group_settings(each) for name, each in watched.optimizers.items()
            }
        return {path: self._packer.pack(value) for path, value in entries.items()}

    def fed_by_the_loss(self) -> Own:
        """The entries of the own part that the body of a loop may change according to the step's loss."""
        others = self._watched.others
        names = [name for name in self._light if not _goes_by_the_count(others[name])]
        own = self.own()
        return {path: own[path] for path in ("run/state", *(f"objects/{name}" for name in names))}

    def writes(self) -> int:
        """A count that grows with each write to the weights, except through `.data`."""
        return sum(versions(list(self._watched.parameters.values())))

    def model(self) -> Tree:
        """Its tensors are the live ones. Whatever is in the own part as well counts only from there."""
        return self._state.capture(with_rank_entries=False)

    def replica(self, model: Tree) -> str:
        """A digest of the model's bits."""
        own = {id(buffer) for buffer in self._small_buffers().values()}
        objects = {name: each for name, each in model["objects"].items() if name not in self._light}
        rest = {**model, "run": None, "objects": objects}
        offsets: list[Any] = []
        copy_tree(rest, lambda leaf: offsets.append(_offset_of(leaf)), same)
        tensors = {path: tensor for path, tensor in tensors_in(rest) if id(tensor) not in own}
        described = list(tensors), offsets, fingerprints(tensors.values())
        return hashlib.sha256(ascii(described).encode()).hexdigest()[:16]

    def _small_buffers(self) -> dict[str, Any]:
        return {key: each for key, each in self._watched.buffers().items() if each.numel() <= SMALL_ELEMENTS}


def joined(model: Tree, own: Own, like: Tree) -> Tree:
    """A restore point. `like` is the live state."""
    for path, packed in own.items():
        part, _, name = path.partition("/")
        value = unpack(packed, like[part].get(name) if part in ("run", "objects") else None)
        if part == "buffers":
            for key, buffer in value.items():
                owner, _, inner = key.partition("/")
                if isinstance(model["models"][owner].get(inner), torch.Tensor | Shard):
                    model["models"][owner][inner] = buffer
        elif part != "optimizers":
            model[part][name] = value
        elif name in model[part]:
            for group, settings in zip(model[part][name]["param_groups"], value, strict=True):
                group.update(settings)
    return model


def changes(early: Own, late: Own) -> Own:
    """The entries that the rest of a step changed, as they were before."""
    return {path: packed for path, packed in early.items() if late.get(path) != packed}


def completed(
    early: Own, tends_to_change: Collection[str], donor: Own, before: Mapping[str, bytes]
) -> Own | None:
    """The own part of a rank that was lost after its backward pass, given a survivor's and its `changes`.

    What the survivor changed, the lost rank would have changed alike if they had it alike. None if they had
    not, or if the lost rank has at times changed something that the survivor left alone.
    """
    if any(early.get(path) != packed for path, packed in before.items()) or {*tends_to_change} - {*before}:
        return None
    return donor | {path: packed for path, packed in early.items() if path not in before}


def _goes_by_the_count(thing: Any) -> bool:
    return isinstance(thing, LRScheduler) and not isinstance(thing, ReduceLROnPlateau)


def _offset_of(leaf: torch.Tensor | Shard) -> Any:
    part = as_shard(leaf)
    return part.offset if isinstance(part, Shard) else None
