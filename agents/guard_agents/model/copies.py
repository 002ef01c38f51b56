"""Finds the copies that a script keeps of its model, such as an EMA, which no optimizer knows of."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from guard_agents.model.heap import alive
from guard_agents.model.optimizer_adapter import optimizers_in
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.shards import address_of, local
from guard_agents.tensors.spot_samples import spot_sample
from guard_agents.torch_internals.tensors import has_values

_LEAST_SHARE = 0.25
"""Of the trained weights, for a part of the model to be worth averaging."""
_Shapes = tuple[torch.Size, ...]


class Copy:
    """Tensors in the shapes of a watched module's. It may be an average, or a frozen reference."""

    is_optimizer_state = False
    """An optimizer holds it in an attribute, as Lookahead does its slow weights."""

    def __init__(
        self, label: str, read: Callable[[], list[torch.Tensor]], originals: Sequence[torch.Tensor]
    ) -> None:
        self.label = label
        self.tensors = read
        """The live ones, weights first. There are none once the script has let go of the copy."""
        self.originals = originals
        self._first_seen = self._digest()
        self._has_moved = False

    @property
    def has_moved(self) -> bool:
        """Whether the script has changed it since it was found."""
        self._has_moved = self._has_moved or self._digest() != self._first_seen
        return self._has_moved

    @torch.no_grad()
    def load(self, saved: Sequence[torch.Tensor] | None) -> None:
        """With None it starts again from the model's weights, as an average does."""
        for tensor, source in zip(self.tensors(), saved or self.originals, strict=False):
            if local(tensor).shape == local(source).shape:
                local(tensor).data.copy_(local(source))

    @property
    def is_abandoned(self) -> bool:
        return not self.tensors()

    def trained_ends(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return the first and the last tensor that stand for trained weights, each with its original."""
        pairs = [pair for pair in zip(self.tensors(), self.originals, strict=False) if pair[1].requires_grad]
        return pairs[:1] + pairs[-1:]

    def _digest(self) -> list[int]:
        return fingerprints([tensor for tensor, _ in self.trained_ends()])


class _HeldWeakly:
    """Reads a list or dict, which takes no weak reference, and lets go of it once its owner has."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __call__(self) -> list[torch.Tensor]:
        if sys.getrefcount(self._container) <= 2:  # this object's reference, and the call's
            self._container = ()
        return _tensors_of(self._container)


class _Slots:
    """Reads one entry for each weight from an optimizer's state, for as long as the optimizer lives."""

    def __init__(self, optimizer: Optimizer, weights: list[torch.Tensor], name: str) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._weights = weights
        self._name = name

    def __call__(self) -> list[torch.Tensor]:
        state = getattr(self._optimizer(), "state", {})
        slots = [state.get(weight, {}).get(self._name) for weight in self._weights]
        return slots if all(slot is not None for slot in slots) else []


def outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    whole = [module for module in modules if "training" in vars(module)]
    inner = {id(child) for module in whole for child in module.children()}
    return [module for module in whole if id(module) not in inner]


def find_copies(watched: Watched, *, in_containers: bool = False) -> list[Copy]:
    """By a scan of the heap, which takes about a tenth of a second."""
    heap = alive((Optimizer, nn.Module, list, dict) if in_containers else (Optimizer, nn.Module))
    originals = _originals(watched)
    holders = alive((Optimizer, nn.Module), heap)
    wrappers: list[Optimizer] = alive(Optimizer, holders)
    optimizers = [each for each in wrappers if "param_groups" in vars(each)]
    trained = {
        id(each) for optimizer in optimizers for each in parameters_of(optimizer)
    } | watched.key_of.keys()
    modules = [
        copy for root in outermost(alive(nn.Module, holders)) for copy in _inside(root, originals, trained)
    ]
    modules += [copy for wrapper in wrappers for copy in _slow_weights(wrapper, watched)]
    if not in_containers:
        return modules
    taken = {0, *(address_of(tensor) for copy in modules for tensor in copy.tensors())}  # 0 is a compiler's
    taken |= {
        address_of(each) for p in watched.parameters.values() for each in (p, p.grad) if each is not None
    }
    for optimizer in optimizers:
        taken |= set(map(address_of, parameters_of(optimizer)))
        taken |= {address_of(each) for state in optimizer.state.values() for each in _tensors_of(state)}
    in_optimizers = {id(value) for optimizer in optimizers for value in vars(optimizer).values()}
    lengths, copies = {len(shapes) for shapes in originals}, modules
    for thing in heap:
        if type(thing) in (list, dict, OrderedDict) and len(thing) in lengths:
            tensors = _tensors_of(thing)
            if (sources := originals.get(_shapes(tensors))) and address_of(tensors[0]) not in taken:
                taken.add(address_of(tensors[0]))
                copy = Copy(f"a {type(thing).__name__} of weights", _HeldWeakly(thing), sources)
                copy.is_optimizer_state = id(thing) in in_optimizers
                copies.append(copy)
    return copies


def _slow_weights(wrapper: Optimizer, watched: Watched) -> list[Copy]:
    """Return the copies in the state of an optimizer that wraps a watched one, and is not watched itself."""
    known = watched.optimizers_and_parts()
    state = vars(wrapper).get("state")
    if wrapper in known or not any(inner in known for inner in optimizers_in(wrapper)):
        return []
    if not isinstance(state, dict) or any(state is getattr(inner, "state", None) for inner in known):
        return []
    weights = [weight for weight in state if id(weight) in watched.key_of and isinstance(state[weight], dict)]
    names = [name for name in state[weights[0]] if _lie_near(state, weights, name)] if weights else []
    copies = [Copy(f"the `{name}` of a wrapper", _Slots(wrapper, weights, name), weights) for name in names]
    for copy in copies:
        copy.is_optimizer_state = True
    return copies


def _lie_near(state: dict[Any, Any], weights: list[torch.Tensor], name: str) -> bool:
    """Tell copies of the weights from moments, which must not start again from the weights."""
    slots = [state[weight].get(name) for weight in weights]
    if not all(isinstance(slot, torch.Tensor) for slot in slots) or _shapes(slots) != _shapes(weights):
        return False
    own = spot_sample(weights).cpu()
    return bool((spot_sample(slots).cpu() - own).norm() < own.norm() / 2)


def _originals(watched: Watched) -> dict[_Shapes, list[torch.Tensor]]:
    """The lists of tensors that a script might copy, by their shapes."""
    if any(engine.partitions_weights for engine in watched.engines):
        return {}  # it leaves empty placeholders, which look alike in any model
    total = sum(each.numel() for each in watched.parameters.values() if each.requires_grad)
    found: dict[_Shapes, list[torch.Tensor]] = {}
    for module in watched.modules.values():
        trained: list[Any] = [each for each in module.parameters() if each.requires_grad and has_values(each)]
        if trained and sum(each.numel() for each in trained) >= _LEAST_SHARE * total:
            state = [each for part in module.modules() for each in _own_tensors(part)]
            weights: list[Any] = list(module.parameters())
            found |= {_shapes(tensors): tensors for tensors in (weights, trained, state)}
    return found


def _inside(module: nn.Module, originals: dict[_Shapes, list[torch.Tensor]], trained: set[int]) -> list[Copy]:
    weights = list(module.parameters())
    if not weights or any(map(nn.parameter.is_lazy, weights)) or weights[0].is_meta:
        return []
    sources = originals.get(_shapes(weights))
    if sources is None or not trained.isdisjoint(map(id, weights)):
        return [copy for child in module.children() for copy in _inside(child, originals, trained)]
    held = weakref.ref(module)

    def read() -> list[torch.Tensor]:
        return [] if (copy := held()) is None else [*copy.parameters(), *copy.buffers()]

    return [Copy(f"a {type(module).__name__}", read, sources)]


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _tensors_of(container: Any) -> list[torch.Tensor]:
    return alive(torch.Tensor, container.values() if isinstance(container, dict) else container)


def _shapes(tensors: Sequence[torch.Tensor]) -> _Shapes:
    """A compiler's fake tensors may have symbols for sizes."""
    return tuple(each.shape if has_values(each) and not each.is_nested else torch.Size() for each in tensors)
