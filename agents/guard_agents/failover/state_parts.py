"""Splits a rank's state in two: the model, which replicas have alike, and the little that is its own."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch

from guard_agents.checkpoints.flat_state import raw_bytes
from guard_agents.comm.waits import Waiter
from guard_agents.failover.digest import quick_digest
from guard_agents.failover.packing import DevicePacker, Packer, unpack
from guard_agents.model.state_tree import Tree, group_settings
from guard_agents.model.watched import SMALL_ELEMENTS, Watched
from guard_agents.restore.run_state import RunState
from guard_agents.step.undo import is_light
from guard_agents.tensors.shards import Shard, as_shard
from guard_agents.tensors.trees import copy_tree, flatten_all, same
from guard_agents.torch_internals.optimizers import scales_left_on_device

Own = dict[str, bytes]
"""What is a rank's own, packed entry by entry."""
_BLOCK = "/block"
"""The entry with the bytes of all tensors that were on an accelerator."""


class StateParts:
    """The own part is generators, small buffers, schedulers and the place in the data."""

    def __init__(self, watched: Watched, state: RunState) -> None:
        self._watched = watched
        self._state = state
        self._light: list[str] = []

    def reassess(self) -> None:
        self._light = [name for name, thing in self._watched.others.items() if is_light(thing)]

    def queue_own(self) -> Callable[[], Own]:
        """Capture what no other rank could supply, with no wait. Any thread may call the reader."""
        with scales_left_on_device(self._watched.scalers.values()):
            return self._queue_own()

    def model_without_waiting(self) -> Tree:
        """Return `model` with each scaler's numbers left as tensors. Only the training thread may call it."""
        with scales_left_on_device(self._watched.scalers.values()):
            return self.model()

    def _queue_own(self) -> Callable[[], Own]:
        watched = self._watched
        entries = {f"run/{name}": value for name, value in self._state.rank_entries().items()}
        entries["buffers/"] = self._small_buffers()
        for name in self._light:
            entries[f"objects/{name}"] = flatten_all(watched.others[name].state_dict())
        for name, scaler in watched.scalers.items():
            entries[f"scalers/{name}"] = scaler.state_dict()
        for name, optimizer in watched.optimizers.items():
            entries[f"optimizers/{name}"] = group_settings(optimizer)
        packer = DevicePacker(watched.device)
        own = {path: packer.pack(value) for path, value in entries.items()}
        block = packer.block()
        if block is None:
            return lambda: own
        fetch = Waiter().fetch(block)
        return lambda: own | {_BLOCK: raw_bytes(fetch.result()).tobytes()}

    def model(self) -> Tree:
        """Its tensors are the live ones. Whatever is in the own part as well counts only from there."""
        return self._state.capture(with_rank_entries=False)

    def digest(self, model: Tree) -> str:
        """Return a digest of the tensors and numbers in `model` that the own part does not replace."""
        return self.queue_digest(model)()

    def queue_digest(self, model: Tree) -> Callable[[], str]:
        """Begin the `digest` with no wait. Any thread may call the reader."""
        own_objects = {*self._light, *self._watched.scalers}
        own_buffers = {id(buffer) for buffer in self._small_buffers().values()}
        shared = {
            **model,
            "run": None,
            "objects": {name: state for name, state in model["objects"].items() if name not in own_objects},
            "optimizers": {name: state["state"] for name, state in model["optimizers"].items()},
        }
        tensors: list[torch.Tensor] = []

        def describe(leaf: torch.Tensor | Shard) -> Any:
            if id(leaf) in own_buffers:
                return None
            part = as_shard(leaf)
            if isinstance(part, Shard):
                tensors.append(part.values)
                return tuple(part.offset)
            tensors.append(part)
            return tuple(part.shape)

        outline = Packer().pack(copy_tree(shared, describe, same))
        numbers = quick_digest(tensors)
        return lambda: hashlib.sha256(outline + ascii(numbers()).encode()).hexdigest()[:16]

    def _small_buffers(self) -> dict[str, Any]:
        return {key: each for key, each in self._watched.buffers().items() if each.numel() <= SMALL_ELEMENTS}


def joined(model: Tree, own: Own, like: Tree) -> Tree:
    """Put a model and a rank's own part together as a restore point. `like` is the live state."""
    own = dict(own)
    block = torch.frombuffer(bytearray(own.pop(_BLOCK)), dtype=torch.uint8) if _BLOCK in own else None
    for path, packed in own.items():
        part, _, name = path.partition("/")
        value = unpack(packed, like[part].get(name) if part in ("run", "objects") else None, block)
        if part == "buffers":
            for key, buffer in value.items():
                owner, _, inner = key.partition("/")
                if isinstance(model["models"][owner].get(inner), torch.Tensor | Shard):
                    model["models"][owner][inner] = buffer
        elif part == "scalers":
            model["objects"][name] = copy_tree(value, _as_number, same)
        elif part != "optimizers":
            model[part][name] = value
        elif name in model[part]:
            for group, settings in zip(model[part][name]["param_groups"], value, strict=True):
                group.update(settings)
    return model


def _as_number(leaf: Any) -> Any:
    return leaf.item() if leaf.numel() == 1 else leaf
