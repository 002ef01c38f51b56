"""The user's objects, sorted by what they are, with a stable key for each tensor."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from guard.errors import UsageError
from guard_agents.model.engines import partition_of, take_apart
from guard_agents.model.optimizer_adapter import optimizers_in
from guard_agents.model.optimizer_adapters import adapter_for
from guard_agents.model.state_adapters import GeneratorState, NestedScheduler, live_parts
from guard_agents.tensors.names import join, plain_modules
from guard_agents.tensors.norms import is_finite
from guard_agents.torch_internals import fsdp
from guard_agents.torch_internals.modules import own_buffers, own_modules, own_parameters
from guard_agents.torch_internals.optimizers import takes_hooks
from guard_agents.torch_internals.tensors import has_values

SMALL_ELEMENTS = 2**16
"""A buffer or an object of this size is cheap enough to copy on every step."""
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)


class _Shape(NamedTuple):
    """What the models and the optimizers' groups are made of."""

    members: list[Any]
    counts: list[int]

    def is_same_as(self, other: "_Shape") -> bool:
        """It calls no `id`, since each such call runs the audit hook that hears of a script's saves."""
        if self.counts != other.counts or len(self.members) != len(other.members):
            return False
        return all(map(is_, self.members, other.members))


class Watched:
    """The objects under guard. A tensor's key is `<object's name>/<its name in the unwrapped model>`."""

    def __init__(self, objects: Sequence[Any], *, with_schedule: bool = True) -> None:
        """Without the schedule, a restore leaves the script's schedulers and step counters as they are."""
        self.with_schedule = with_schedule
        self.settings: set[str] = set()
        """The buffers that steps are seen to leave alone, such as a switch or a temperature."""
        self._prefixed = len(objects) == 1 and isinstance(objects[0], Mapping)
        self.models: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.scalers: dict[str, torch.amp.GradScaler] = {}
        self.others: dict[str, Any] = {}
        named = dict(objects[0]) if self._prefixed else _named(objects)
        named, self.engines = take_apart(named, with_schedule=with_schedule)
        for name, thing in named.items():
            self._add(name, thing)
        if not (self.models or self.optimizers):
            raise UsageError("guard.watch needs at least a model or an optimizer")
        self.adapters = [adapter_for(optimizer) for optimizer in self.optimizers.values()]
        """In the order of `optimizers`."""
        self._index()
        if self._without_values and with_schedule:  # a step that gave it values could not be run again
            raise UsageError(
                f"{self.label(next(iter(self._without_values)))} has no values yet: materialise the model, "
                "or run a lazy module once, before guard.watch"
            )

    def _add(self, name: str, thing: Any) -> None:
        if not isinstance(name, str) or not name or "/" in name:
            raise UsageError(f"a watched object's name is a string without '/', not {name!r}")
        if isinstance(thing, nn.Module):
            self.models[name] = thing
        elif isinstance(thing, Optimizer):
            self._add_optimizer(name, _inner_optimizer(thing))
        elif isinstance(thing, torch.amp.GradScaler):
            if thing.is_enabled():
                self.scalers[name] = thing
        elif isinstance(thing, torch.Generator):
            self.others[name] = GeneratorState(thing)
        elif hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
            is_nested = hasattr(thing, "optimizer") and live_parts(thing.state_dict())
            self.others[name] = NestedScheduler(thing) if is_nested else thing
        elif thing is not None:
            raise UsageError(
                f"cannot watch {name!r}, a {type(thing).__name__}: it has no state_dict and load_state_dict"
            )

    def _add_optimizer(self, name: str, optimizer: Optimizer) -> None:
        """A wrapper in the style of Lookahead takes no hooks, so the optimizers inside it are guarded."""
        if takes_hooks(optimizer):
            self.optimizers[name] = optimizer
            return
        inner = list(dict.fromkeys(optimizers_in(optimizer)))
        if not inner:
            raise UsageError(
                f"cannot watch {name!r}: {type(optimizer).__name__} never calls Optimizer.__init__"
            )
        for place, each in enumerate(inner):
            self._add_optimizer(f"{name}.{place}" if place else name, each)
        if type(optimizer).state_dict is not Optimizer.state_dict:
            self.others[f"{name}.{type(optimizer).__name__}"] = optimizer

    def _index(self) -> None:
        self.modules: dict[str, nn.Module] = {}
        self._without_values: dict[str, torch.Tensor] = {}
        """These are watched from the step in which they get values, if that ever comes."""
        seen: set[int] = set()
        for model_name, model in self.models.items():
            for name, module in plain_modules(model):
                key, lazy = f"{model_name}/{name}", _lazy_tensors(module)
                self._without_values |= {child_key(key, own): tensor for own, tensor in lazy.items()}
                if id(module) not in seen and not (lazy and name):  # a lazy layer refuses most questions
                    seen.add(id(module))
                    self.modules[key] = module
        self.flat_handles = [handle for _, handle in fsdp.flat_handles(self.models.values())]
        self.reshard()
        self.parameters: dict[str, torch.Tensor] = {}
        self.key_of: dict[int, str] = {}
        for key, parameter in chain(self._registered(), self._optimized()):
            if not has_values(parameter):
                self._without_values[key] = parameter
            elif id(parameter) not in self.key_of:
                self.key_of[id(parameter)] = key
                self.parameters[key] = parameter
        self.buffer_slots: dict[str, tuple[nn.Module, str]] = {}
        self._counter_slots: list[tuple[nn.Module, str]] = []
        for key, module in self.modules.items():
            for name, buffer in own_buffers(module).items():
                if isinstance(buffer, nn.UninitializedBuffer):
                    continue
                if not self.with_schedule and _is_step_counter(module, name):
                    self._counter_slots.append((module, name))
                else:
                    self.buffer_slots[child_key(key, name)] = (module, name)
        self.device = next(
            (p.device for p in self.parameters.values() if p.device.type != "cpu"), torch.device("cpu")
        )
        modules = self.modules.values()
        self._tables: list[Any] = [
            table for module in modules for table in (own_parameters(module), own_modules(module))
        ]
        self._buffer_tables = [own_buffers(module) for module in modules]
        self._shape = self._current_shape()
        self.group_sizes = [
            [len(group["params"]) for group in each.param_groups] for each in self.optimizers.values()
        ]

    def _registered(self) -> Iterator[tuple[str, torch.Tensor]]:
        for key, module in self.modules.items():
            for name, tensor in own_parameters(module).items():
                if tensor is not None:
                    yield child_key(key, name), partition_of(tensor)

    def _optimized(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, optimizer in self.optimizers.items():
            for place, parameter in enumerate(parameters_of(optimizer)):
                yield f"{name}/{place}", parameter

    def _current_shape(self) -> _Shape:
        tables = [table.values() for table in self._tables if table]
        groups = [group["params"] for each in self.optimizers.values() for group in each.param_groups]
        materialised = sum(map(has_values, self._without_values.values()))
        counts = [*map(len, groups), sum(map(len, self._buffer_tables)), materialised]
        return _Shape(list(chain(*tables, *groups)), counts)

    def refresh(self) -> bool:
        """Catch up with layers that were added, replaced or pruned. Returns whether there were any."""
        if self._current_shape().is_same_as(self._shape):
            return False
        self.reshard()  # between a forward pass and its backward pass, gathered weights stand in their places
        if self._current_shape().is_same_as(self._shape):
            return False
        before = self._shape
        self._index()
        return not self._shape.is_same_as(before)

    def optimizers_and_parts(self) -> list[Optimizer]:
        """Return the optimizers, and those inside them, which may have groups and a schedule of their own."""
        parts = (part for adapter in self.adapters for part in adapter.parts())
        return [part for part in dict.fromkeys(parts) if hasattr(part, "param_groups")]

    def reshard(self) -> None:
        """A forward pass with no backward leaves FSDP2's gathered parameters in place of the real ones."""
        for module in self.sharded_modules():
            module.reshard()
        for handle in self.flat_handles:
            fsdp.free_gathered(handle)
        for engine in self.engines:
            engine.release_gathered()

    def sharded_modules(self) -> list[Any]:
        return list(filter(is_fully_sharded, self.modules.values()))

    def buffers(self) -> dict[str, torch.Tensor]:
        """Looked up anew, since a module may assign another tensor to a buffer in any step."""
        found = {key: own_buffers(module).get(name) for key, (module, name) in self.buffer_slots.items()}
        return {key: buffer for key, buffer in found.items() if buffer is not None}

    def scripts_buffers(self) -> set[int]:
        """Return the ids of the buffers that go on with the schedule: counters and finite settings."""
        counters = [own_buffers(module).get(name) for module, name in self._counter_slots]
        settings = [buffer for key, buffer in self.buffers().items() if key in self.settings]
        return {id(buffer) for buffer in (*counters, *filter(is_finite, settings)) if buffer is not None}

    def owner_key(self, key: str) -> str:
        """Of the module that holds this tensor."""
        model_name, _, name = key.partition("/")
        return f"{model_name}/{name.rpartition('.')[0]}"

    def owner(self, key: str) -> nn.Module | None:
        return self.modules.get(self.owner_key(key))

    def in_a_model(self, key: str) -> bool:
        return key.partition("/")[0] in self.models

    def where(self, key: str | None) -> str | None:
        """A module's or tensor's name as the user knows it."""
        if key is None or not self.in_a_model(key):
            return None
        model_name, _, name = key.partition("/")
        return join(model_name, name) if self._prefixed else name

    def label(self, key: str) -> str:
        """For a message."""
        owner, _, name = key.partition("/")
        if not self.in_a_model(key):
            return f"parameter {name} of `{owner}`"
        return f"`{self.where(key)}`" if self.where(key) else "the model's own `forward`"

    def keys_at(self, wheres: Sequence[str]) -> list[str]:
        """The parameters that these names, or the modules with these names, stand for."""
        return [
            key
            for key in self.parameters
            if "*" in wheres or any(f"{self.where(key) or key}.".startswith(f"{where}.") for where in wheres)
        ]


def child_key(module_key: str, name: str) -> str:
    return module_key + name if module_key.endswith("/") else f"{module_key}.{name}"


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return adapter_for(optimizer).weights()


def is_fully_sharded(module: nn.Module) -> bool:
    """Tell whether it has gone through FSDP2's `fully_shard`."""
    return hasattr(type(module), "set_requires_gradient_sync")


def _lazy_tensors(module: nn.Module) -> dict[str, Any]:
    tensors = own_parameters(module).items(), own_buffers(module).items()
    return {name: tensor for name, tensor in chain(*tensors) if isinstance(tensor, _LAZY)}


def _is_step_counter(module: nn.Module, name: str) -> bool:
    """Tell whether this buffer is a lone whole number. One beside weights or statistics belongs to them."""
    buffer = own_buffers(module)[name]
    if buffer is None or buffer.dtype not in (torch.int32, torch.int64) or buffer.shape not in ((), (1,)):
        return False
    neighbours = [*own_parameters(module).values(), *own_buffers(module).values()]
    return not any(tensor is not None and tensor.is_floating_point() for tensor in neighbours)


def _inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """Accelerate's and Lightning's wrappers pass everything on to the optimizer that they hold."""
    is_wrapper = type(optimizer).__name__ in ("AcceleratedOptimizer", "LightningOptimizer")
    return _inner_optimizer(optimizer.optimizer) if is_wrapper else optimizer  # type: ignore[attr-defined]


def _named(objects: Sequence[Any]) -> dict[str, Any]:
    roles = {nn.Module: "model", Optimizer: "optimizer", torch.amp.GradScaler: "scaler"}
    named: dict[str, Any] = {}
    for thing in objects:
        if thing is None:
            continue
        fallback = "scheduler" if hasattr(thing, "get_last_lr") else "object"
        role = next((role for kind, role in roles.items() if isinstance(thing, kind)), fallback)
        count = sum(name.partition("_")[0] == role for name in named)
        named[f"{role}_{count}" if count else role] = thing
    return named
