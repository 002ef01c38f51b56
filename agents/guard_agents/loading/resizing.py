"""Shrinks a model's layers to the sizes that structured pruning left, and refuses other shapes."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn

from guard.errors import CheckpointError
from guard_agents.loading.adapters import LiveAdapters
from guard_agents.loading.live_model import LiveModel
from guard_agents.loading.weight_forms import shape_of
from guard_agents.model.quantized import scale_keys
from guard_agents.tensors.names import join, unwrap
from guard_agents.tensors.shards import is_sharded
from guard_agents.torch_internals.state_dicts import (
    EXTRA_STATE,
    has_own_loader,
    is_batch_or_instance_norm,
    is_convolution,
)

Shape = tuple[int, ...]
Change = tuple[int, int]
"""A width in the model, and in the checkpoint."""

_MATRICES = (
    ("Linear", "in_features", "out_features"),
    ("Embedding", "num_embeddings", "embedding_dim"),
    ("Conv1D", "nx", "nf"),  # the linear layer of transformers' GPT-2
)


@dataclass
class Layer:
    """How one module changes."""

    name: str
    attributes: dict[str, Any] = field(default_factory=dict)
    takes: Change | None = None
    gives: Change | None = None
    width: int | None = None
    """The length that its vectors, such as the bias, must have."""


class ResizePlan:
    """Making one only plans, and raises CheckpointError unless structured pruning explains the shapes."""

    def __init__(self, target: LiveModel, values: Mapping[str, Any]) -> None:
        self._target = target
        self._shapes = {key: shape_of(values[weight.main.key]) for key, weight in target.weights.items()}
        self._scales = set(scale_keys(unwrap(target.model), target.state))
        self._doubts: list[str] = []
        self._changed = [key for key in target.weights if self._must_shrink(key)]
        if self._changed and (adapters := LiveAdapters(target)):
            for key in filter(adapters.owns, self._changed):
                self._refuse(key, "an adapter's size sets its scale, so give the model the saved one")
        self._layers = [
            self._plan(name) for name in dict.fromkeys(key.rpartition(".")[0] for key in self._changed)
        ]
        self._require_connected()
        entries = [entry for key in self._changed for entry in target.weights[key].entries()]
        self.tensors: list[tuple[torch.Tensor, Shape]] = [(e.value, shape_of(values[e.key])) for e in entries]
        self.notes = [f"shrank {key} from {self._live(key)} to {self._shapes[key]}" for key in self._changed]

    def attributes(self) -> Iterator[tuple[nn.Module, str, Any]]:
        for layer in self._layers:
            for name, value in layer.attributes.items():
                yield self._target.modules[layer.name], name, value

    def doubts(self) -> Iterator[str]:
        """A layer's parent can hold sizes of its own, which no checkpoint records."""
        yield from self._doubts
        for name in dict.fromkeys(layer.name.rpartition(".")[0] for layer in self._layers):
            fields = vars(self._target.modules[name])
            if counts := [key for key, value in fields.items() if "head" in key and type(value) is int]:
                yield f"layers of {name or 'the model'} shrank: check that {', '.join(counts)} still hold"

    def _live(self, key: str) -> Any:
        return shape_of(self._target.weights[key].main.value)

    def _must_shrink(self, key: str) -> bool:
        live, saved, owner = self._live(key), self._shapes[key], self._target.owner(key)
        if live is None or live == saved or (live, saved) == ((), (1,)) or key.endswith(EXTRA_STATE):
            return False
        if key in self._scales or (
            owner is not None and _sizes_its_own_buffer(owner, key.rpartition(".")[2])
        ):
            return False
        if self._target.is_lookup_table(key) and len(live) == len(saved) == 2 and 0 < saved[0] != live[0]:
            self._refuse(
                key,
                f"its vocabulary or its number of positions was {saved[0]} and is {live[0]}, which is no "
                f"pruning. Load into a model with {saved[0]} rows, and then resize that",
            )
        if (
            owner is None
            or len(live) != len(saved)
            or not all(0 < b <= a for a, b in zip(live, saved, strict=True))
        ):
            self._refuse(key, "it is empty" if 0 in saved else "")
        wrapped = any(
            isinstance(each, nn.parallel.DistributedDataParallel) for each in self._target.model.modules()
        )
        if wrapped or is_sharded(self._target.weights[key].main.value):
            self._refuse(key, "to shrink layers, load before wrapping the model in DDP or FSDP")
        return True

    def _plan(self, name: str) -> Layer:
        module, weight = self._target.modules[name], join(name, "weight")
        own = [key for key in self._target.own_keys[name] if self._shapes[key]]
        leader = weight if weight in own else own[0]
        layer = _layer(name, module, self._live(leader), self._shapes[leader])
        if layer is None:
            self._refuse(
                next(key for key in own if key in self._changed),
                f"a {type(module).__name__} cannot shrink so",
            )
        for key in own:
            if (
                layer.width is not None
                and len(self._shapes[key]) == 1
                and self._shapes[key] != (layer.width,)
            ):
                self._refuse(key, f"the rest of its layer has {layer.width} outputs")
        return layer

    def _require_connected(self) -> None:
        """Pruning a unit takes it from one layer's outputs and another's inputs. A new head does not."""
        feeding, fed = set(), set()
        for (i, producer), (j, consumer) in itertools.permutations(enumerate(self._layers), 2):
            if i > j and self._runs_in_order(consumer.name, producer.name):
                continue
            if producer.gives and consumer.takes and _feeds(producer.gives, consumer.takes, earlier=i < j):
                feeding.add(producer.name)
                fed.add(consumer.name)
        self._doubt_the_ends(feeding, fed)
        given = [layer.gives for layer in self._layers if layer.gives]
        for layer in self._layers:
            key = next(key for key in self._changed if key.rpartition(".")[0] == layer.name)
            if layer.gives and layer.name not in feeding:
                self._refuse(key, "no later layer has shrunk to match, so this is another architecture")
            if layer.takes and layer.name not in fed:
                self._refuse(key, "no earlier layer has shrunk to match, so this is another architecture")
            if not layer.gives and not layer.takes:  # a norm or a scale follows the layer before it
                changes = filter(None, map(_change, self._live(key), self._shapes[key]))
                if not all(any(_feeds(gives, change, earlier=True) for gives in given) for change in changes):
                    self._refuse(key, "no other layer has shrunk to match")

    def _runs_in_order(self, first: str, second: str) -> bool:
        """Whether the order of their definition is known to be the one in which they run."""
        pairs = zip(first.split("."), second.split("."), strict=False)
        shared = ".".join(part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        return type(self._target.modules[shared]).forward is nn.Sequential.forward

    def _doubt_the_ends(self, feeding: set[str], fed: set[str]) -> None:
        """Layers may be defined in another order than they run, unless the first fits the next."""
        matrices = {key: shape for key, shape in self._shapes.items() if shape and len(shape) > 1}
        names, shapes = [key.rpartition(".")[0] for key in matrices], list(matrices.values())
        if not (names and names[0] in fed and names[-1] in feeding):
            return
        text = (
            f"the inputs of {names[0]} and the outputs of {names[-1]} shrank. If they are the "
            "model's own inputs and outputs, this was no pruning: its vocabulary or classes have grown"
        )
        if shapes[0][0] == shapes[1][1]:
            self._refuse(next(iter(matrices)), text)
        self._doubts.append(text)

    def _refuse(self, key: str, reason: str) -> NoReturn:
        mismatch = (
            f"size mismatch: {key} has the shape {self._shapes[key]} in it and {self._live(key)} in the model"
        )
        raise CheckpointError(f"{mismatch}; {reason}" if reason else mismatch)


def _sizes_its_own_buffer(module: nn.Module, name: str) -> bool:
    """Observers and caches resize their buffers in a loading method of their own."""
    return name in dict(module.named_buffers(recurse=False, remove_duplicate=False)) and has_own_loader(
        module
    )


def _feeds(gives: Change, takes: Change, *, earlier: bool) -> bool:
    """Directly, through a flatten or a split (the ratio stays), or as part of a concatenation."""
    in_proportion = gives[0] * takes[1] == gives[1] * takes[0]
    return in_proportion or (earlier and takes[0] > gives[0] and takes[0] - takes[1] >= gives[0] - gives[1])


def _change(live: int, saved: int) -> Change | None:
    return None if live == saved else (live, saved)


def _layer(name: str, module: nn.Module, live: Shape, saved: Shape) -> Layer | None:
    if is_convolution(module):
        return _convolution(name, module, saved) if live[2:] == saved[2:] else None
    for kind, inputs, outputs in _MATRICES:
        if kind in (each.__name__ for each in type(module).__mro__) and len(saved) == 2:
            rows_are_outputs = kind == "Linear"
            (live_in, live_out), (new_in, new_out) = (
                s[::-1] if rows_are_outputs else s for s in (live, saved)
            )
            attributes = {inputs: new_in, outputs: new_out}
            attributes = {key: value for key, value in attributes.items() if hasattr(module, key)}
            return Layer(name, attributes, _change(live_in, new_in), _change(live_out, new_out), new_out)
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return Layer(name, {"normalized_shape": saved}, width=saved[0])
    if isinstance(module, nn.GroupNorm):
        return (
            None if saved[0] % module.num_groups else Layer(name, {"num_channels": saved[0]}, width=saved[0])
        )
    if is_batch_or_instance_norm(module) or isinstance(module, nn.PReLU):
        attribute = "num_parameters" if isinstance(module, nn.PReLU) else "num_features"
        return Layer(name, {attribute: saved[0]}, width=saved[0])
    return None if type(module).__module__.startswith("torch.nn.") else Layer(name)


def _convolution(name: str, module: Any, saved: Shape) -> Layer:
    if 1 < module.groups == module.in_channels == module.out_channels:  # depthwise, so it follows its input
        return Layer(name, dict.fromkeys(("in_channels", "out_channels", "groups"), saved[0]), width=saved[0])
    sides = saved[0], saved[1] * module.groups
    inputs, outputs = sides if module.transposed else sides[::-1]
    attributes = {"in_channels": inputs, "out_channels": outputs}
    return Layer(
        name, attributes, _change(module.in_channels, inputs), _change(module.out_channels, outputs), outputs
    )
