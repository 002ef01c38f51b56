"""Shows whether a step changes state of the script's own, which a second run would change again."""

import functools
import random
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from guard_agents.model.watched import SMALL_ELEMENTS, Watched, parameters_of
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.norms import plain_values

_MOST_OBJECTS = 200_000
_SAMPLE = 256
"""Of a longer container or tensor, only the length and so many members are looked at."""
_FRAMEWORKS = {
    "torch",
    "guard",
    "guard_agents",
    "accelerate",
    "transformers",
    "lightning",
    "pytorch_lightning",
}
_SERVICES = {"builtins", "_io", "logging", "threading"}
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class _Opaque(Exception):
    """The step can reach something whose use leaves no mark."""


def script_state(step: Any, watched: Watched) -> list[Any] | None:
    """What the step and the models can reach, less what the guard takes back. None if that cannot be told."""
    restored = [
        *watched.others.values(),
        *(getattr(each, "_generator", None) for each in watched.others.values()),
    ]
    restored += [each for optimizer in watched.optimizers.values() for each in parameters_of(optimizer)]
    restored += [each for each in watched.buffers().values() if each.numel() <= SMALL_ELEMENTS]
    seen: dict[int, Any] = {id(each): each for each in restored if each is not None}
    pending, values, tensors = [step, *watched.models.values()], list[Any](), list[torch.Tensor]()
    try:
        while pending:
            thing = pending.pop()
            if thing is None or isinstance(thing, int | float | str | bytes | np.generic):
                values.append(repr(thing) if isinstance(thing, float | np.generic) else thing)
            elif id(thing) not in seen:
                seen[id(thing)] = thing
                if isinstance(thing, torch.Tensor):
                    tensors.append(_sample_of(plain_values(thing).detach()))
                else:
                    pending += _inside(thing)
            if len(seen) > _MOST_OBJECTS:
                return None
        return [values, fingerprints(tensors)]
    except Exception:  # the script's objects may raise anything
        return None


def _sample_of(tensor: torch.Tensor) -> torch.Tensor:
    while tensor.numel() > _SAMPLE * _SAMPLE and tensor.dim() > 1:
        tensor = tensor[0]
    return tensor[: _SAMPLE * _SAMPLE] if tensor.dim() else tensor


def _inside(thing: Any) -> Iterable[Any]:
    match thing:
        case dict():
            return [
                len(thing),
                *(thing.values() if len(thing) <= _SAMPLE else list(thing.values())[-_SAMPLE:]),
            ]
        case list() | tuple() | deque() | set():
            return [len(thing), *list(thing)[-_SAMPLE:]]
        case np.ndarray():
            return [thing.flat[:_SAMPLE].tobytes()]
        case random.Random():
            return [hash(thing.getstate())]
        case np.random.Generator():
            return [repr(thing.bit_generator.state)]
        case np.random.RandomState():
            return list(thing.get_state()[1:3])  # type: ignore[index]
        case torch.Generator():
            return [thing.get_state()]
        case types.FunctionType():
            return _reached_by(thing)
        case types.MethodType():
            return [thing.__func__, thing.__self__]
        case types.BuiltinMethodType() | types.MethodWrapperType():
            return [thing.__self__]
        case functools.partial():
            return [thing.func, thing.args, thing.keywords]
    package = type(thing).__module__.partition(".")[0]
    if isinstance(thing, Iterator) and package != "_io":
        raise _Opaque
    if package in _FRAMEWORKS | _SERVICES and not isinstance(thing, nn.Module):
        return []
    methods = [each for each in vars(type(thing)).values() if isinstance(each, types.FunctionType)]
    return [*getattr(thing, "__dict__", {}).values(), *methods]


def _reached_by(function: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    if function.__code__.co_filename.startswith(_INSTALLED):
        return cells
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return cells + [function.__globals__.get(name) for code in codes for name in code.co_names]
