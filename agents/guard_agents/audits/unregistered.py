"""Layers that a model keeps where `parameters()` and `state_dict()` do not look."""

import linecache
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from guard.records import Incident, Kind
from guard_agents.audits.finding import users_line, warning
from guard_agents.model.heap import alive
from guard_agents.model.watched import Watched, child_key, parameters_of
from guard_agents.torch_internals.graphs import value_of

_MODULE_FIELDS = frozenset(vars(nn.Module()))
_MOST_ITEMS = 64
_DEEPEST = 3
_LONGEST_CONSTRUCTOR = 200


class Unregistered(NamedTuple):
    """A module's attribute that holds parameters with gradients, which the model does not know."""

    key: str
    holder: type
    weights: list[torch.Tensor]
    line: str | None

    def warning(self, watched: Watched, step: int) -> Incident:
        if issubclass(self.holder, torch.Tensor):
            what = "the result of an operation on a parameter, such as `.to(...)`, and not a parameter itself"
            advice = "Make `nn.Parameter(...)` the outermost call"
        else:
            what = f"a plain {self.holder.__name__}"
            advice = "Use `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`, or freeze these weights"
        size = sum(weight.numel() for weight in self.weights)
        text = (
            f"{watched.label(self.key)} is {what}, so its {size:,} weights are not registered: they get "
            "gradients, but no optimizer trains them, and `state_dict` leaves them out"
        )
        incident = warning(step, Kind.NOT_OPTIMIZED, text, advice, self.line)
        return incident.replace(where=watched.where(self.key))


def unregistered_layers(watched: Watched) -> list[Unregistered]:
    """Search the modules' attributes. Call this after a backward pass.

    A list is also the usual way to keep a teacher out of a checkpoint. That one is frozen, or in eval mode.
    """
    found = []
    for key, module in watched.modules.items():
        for name in sorted(vars(module).keys() - _MODULE_FIELDS):
            holder = vars(module)[name]
            unknown = (each for each in _parameters_in(holder, _DEEPEST) if id(each) not in watched.key_of)
            if weights := list(filter(_has_gradient, unknown)):
                line = _assignment_of(module, name)
                found.append(Unregistered(child_key(key, name), type(holder), weights, line))
    return found


def held_by_any_optimizer() -> set[int]:
    """Return the ids of the weights of all live optimizers, watched or not, by a scan of the heap."""
    optimizers = [each for each in alive(Optimizer) if "param_groups" in vars(each)]
    return {id(weight) for optimizer in optimizers for weight in parameters_of(optimizer)}


def _parameters_in(thing: Any, depth: int) -> Iterator[torch.Tensor]:
    kind = type(thing)  # `isinstance` would wake a lazy proxy
    if issubclass(kind, nn.Parameter):
        yield thing
    elif kind is torch.Tensor:
        value = value_of(thing)
        if value is not None and value.operation in ("ToCopy", "Unsqueeze", "View"):
            leaves = (getattr(source.node, "variable", None) for source in filter(None, value.inputs))
            yield from (leaf for leaf in leaves if type(leaf) is nn.Parameter)
    elif issubclass(kind, nn.Module):
        if depth < _DEEPEST and thing.training:
            yield from thing.parameters()
    elif depth and issubclass(kind, list | tuple | dict):
        for item in islice(dict.values(thing) if issubclass(kind, dict) else thing, _MOST_ITEMS):
            yield from _parameters_in(item, depth - 1)


def _has_gradient(parameter: torch.Tensor) -> bool:
    gradient = parameter.grad if parameter.is_leaf else None
    return type(gradient) is torch.Tensor and not gradient.is_sparse and bool(gradient.any())


def _assignment_of(module: nn.Module, name: str) -> str | None:
    """Return the line of the module's constructor that sets this attribute."""
    code = getattr(type(module).__init__, "__code__", None)
    if code is None:
        return None
    pattern = re.compile(rf"\.{re.escape(name)}\b")
    numbers = range(code.co_firstlineno, code.co_firstlineno + _LONGEST_CONSTRUCTOR)
    lines = (number for number in numbers if pattern.search(linecache.getline(code.co_filename, number)))
    return users_line([(code.co_filename, next(lines, code.co_firstlineno))])
