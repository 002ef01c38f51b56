"""Shows whether a step changes state of the script's own, which a second run would change again."""

import functools
import io
import random
import sys
import sysconfig
import types
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from guard_agents.libraries import ADAPTED
from guard_agents.model.watched import SMALL_ELEMENTS, Watched, parameters_of
from guard_agents.tensors.cuda_graphs import is_overwritten
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.norms import plain_values
from guard_agents.torch_internals.modules import own_parameters

_MOST_OBJECTS = 500_000
_MOST_ELEMENTS = 2**28
"""Of one array or tensor, outside the watched models. A larger one is likely the whole dataset."""
_MOST_COUNTERS_IN_A_LIST = 8
_FRAMEWORKS = {
    "torch",
    "guard",
    "guard_agents",
    "accelerate",
    "transformers",
    "lightning",
    "pytorch_lightning",
    *ADAPTED,
}
_COMMUNICATION_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
"""A step that moves their state is not repeated on suspicion, since not every sandbox takes that back."""
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_SERVICES = {"builtins", "_io", "logging", "threading"}
_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(torch.__file__).parents[1]),  # an environment may be layered on another
)
_THREAD_IO = Path("/proc/thread-self/io")
_HAS_THREAD_IO = _THREAD_IO.exists()
_GLOBAL_GENERATORS = (
    torch.default_generator,
    *(getattr(each, "__self__", None) for each in (random.seed, np.random.rand)),
)


class _Opaque(Exception):
    """The step can reach something whose use leaves no mark, or that is too large to look at."""


class Counter(NamedTuple):
    """A place in which the script keeps an integer, with the value that it had when it was found."""

    holder: Any
    """A dict, a list or a closure's cell."""
    key: Any
    value: int

    @property
    def present(self) -> Any:
        if isinstance(self.holder, types.CellType):
            return self.holder.cell_contents
        if isinstance(self.holder, dict):
            return self.holder.get(self.key)
        return self.holder[self.key] if self.key < len(self.holder) else None

    def put_back(self) -> None:
        if type(self.present) is not int or self.present == self.value:
            return
        if isinstance(self.holder, types.CellType):
            self.holder.cell_contents = self.value
        else:
            self.holder[self.key] = self.value


def script_state(
    roots: list[Any],
    watched: Watched,
    *,
    in_sandbox: bool = False,
    with_models: bool = True,
    with_output: bool = True,
    on_object: Callable[[Any], object] = lambda thing: None,
) -> list[Any] | None:
    """What the `roots` and the models can reach, less what the guard takes back. None if that cannot be told.

    `in_sandbox`: the code would run in a `Sandbox`, which also takes back the modules' tensors and numbers.
    `with_output`: what this thread prints or writes counts too.
    `on_object` is shown all that is reached, but plain values.
    """
    restored = [
        *_GLOBAL_GENERATORS,
        *watched.optimizers.values(),
        *watched.scalers.values(),
        *(part for engine in watched.engines for part in engine.machinery()),
    ]
    if not in_sandbox:
        restored += watched.others.values()
        restored += [getattr(each, "_generator", None) for each in watched.others.values()]
    restored += [each for optimizer in watched.optimizers.values() for each in parameters_of(optimizer)]
    restored += [each for each in watched.buffers().values() if in_sandbox or each.numel() <= SMALL_ELEMENTS]
    pending = list(roots)
    if with_models:
        pending += watched.models.values()
        for thing in (*watched.optimizers.values(), *watched.others.values()):
            pending += _hooks_of(thing)
    for module in watched.modules.values():
        if in_sandbox:
            restored.append(module)
            pending += [type(module), *(each for each in vars(module).values() if _can_hold_state(each))]
        if in_sandbox or watched.engines:  # a layout gathers these, or fills them from its master weights
            restored += [own_parameters(module), *own_parameters(module).values()]
    seen: dict[int, Any] = {id(each): each for each in restored if each is not None}
    values: list[Any] = []
    tensors: list[torch.Tensor] = []
    try:
        while pending:
            thing = pending.pop()
            if thing is None or isinstance(thing, int | float | str | bytes | np.generic):
                values.append(repr(thing) if isinstance(thing, float | np.generic) else thing)
            elif id(thing) not in seen:
                seen[id(thing)] = thing
                on_object(thing)
                if not isinstance(thing, torch.Tensor):
                    pending += _inside(thing)
                elif is_overwritten(thing):
                    values.append("overwritten")
                elif thing.numel() <= _MOST_ELEMENTS or id(thing) in watched.key_of:
                    tensors.append(plain_values(thing).detach())
                else:
                    return None
            if len(seen) + len(values) + len(pending) > _MOST_OBJECTS:
                return None
        return [*values, fingerprints(tensors), bytes_written() if with_output else None]
    except Exception:  # the script's objects may raise anything
        return None


def state_of_data(watched: Watched, data: Any) -> list[Any] | None:
    """Return the `script_state` that a function of the epoch can reach."""
    return script_state([data], watched, with_models=False)


def counters_in(thing: Any) -> list[Counter]:
    """Return the integers that this object of the script's holds itself."""
    places: Iterable[tuple[Any, Any, Any]] = ()
    if isinstance(thing, dict):
        places = ((thing, key, value) for key, value in thing.items())
    elif isinstance(thing, list):
        places = ((thing, place, value) for place, value in enumerate(thing[:_MOST_COUNTERS_IN_A_LIST]))
    elif isinstance(thing, types.FunctionType):
        places = [
            *((cell, None, cell.cell_contents) for cell in cells_of(thing)),
            *((thing.__globals__, name, value) for name, value in globals_of(thing).items()),
        ]
    elif (own := own_attributes(thing)) is not None:
        places = ((own, name, value) for name, value in own.items())
    return [Counter(*place) for place in places if type(place[2]) is int]


def cells_of(function: types.FunctionType) -> list[types.CellType]:
    """Return those of its closure that hold a value."""
    return [cell for cell in function.__closure__ or () if cell != types.CellType()]


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Return those that it names, if it is the script's."""
    names = [] if function.__code__.co_filename.startswith(_INSTALLED) else _names_in(function)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def own_attributes(thing: Any) -> dict[str, Any] | None:
    """Return the table of an object's attributes, if they count as the script's state."""
    own = getattr(thing, "__dict__", None) if _is_looked_into(thing) else None
    return own if type(own) is dict and not isinstance(thing, torch.Tensor) else None


def _hooks_of(thing: Any) -> list[Any]:
    """Return the functions that a watched object holds. What they change is not restored with that object."""
    own = getattr(thing, "__dict__", {})
    # One that stands in for a method, as a scheduler's does for `step`, is no hook.
    attributes = [value for name, value in own.items() if not hasattr(type(thing), name)]
    tables = [value for value in attributes if isinstance(value, OrderedDict)]
    held = [*attributes, *(hook for table in tables for hook in table.values())]
    functions = [value for value in held if isinstance(value, _FUNCTIONS)]
    return [each for each in functions if not str(each.__module__).startswith("guard_agents.")]


def bytes_written() -> int | None:
    """Return how much this thread has printed, logged or written to any file. Only Linux counts that."""
    if not _HAS_THREAD_IO:
        return None
    sys.stdout.flush()
    sys.stderr.flush()
    words = _THREAD_IO.read_bytes().split()
    return int(words[words.index(b"wchar:") + 1])


def _can_hold_state(value: Any) -> bool:
    return not (value is None or isinstance(value, int | float | str | tuple | torch.Tensor))


def _inside(thing: Any) -> Iterable[Any]:
    match thing:
        case dict() | list() | tuple() | deque() | set() if len(thing) > _MOST_OBJECTS:
            raise _Opaque
        case dict():
            return [len(thing), *thing.values()]
        case list() | tuple() | deque() | set():
            return [len(thing), *thing]
        case np.memmap() if not thing.flags.writeable:
            return []
        case np.ndarray() if thing.size > _MOST_ELEMENTS:
            raise _Opaque
        case np.ndarray():
            return thing.flat if thing.dtype.hasobject else [zlib.crc32(thing.tobytes())]
        case random.Random():
            return [hash(thing.getstate())]
        case np.random.Generator():
            return [repr(thing.bit_generator.state)]
        case np.random.RandomState():
            return list(thing.get_state()[1:3])  # type: ignore[index]
        case torch.Generator():
            return [thing.get_state()]
        case io.IOBase() if not thing.closed and thing.writable() and thing.seekable():
            return [thing.tell()]
        case types.FunctionType():
            return _reached_by(thing)
        case types.MethodType():
            return [thing.__func__, thing.__self__]
        case types.BuiltinMethodType() | types.MethodWrapperType():
            return [thing.__self__]
        case functools.partial():
            return [thing.func, thing.args, thing.keywords]
        case staticmethod() | classmethod():
            return [thing.__func__]
        case property():
            return [thing.fget, thing.fset]
        case type():
            own = (each for each in thing.__mro__ if _package_of(each) not in _FRAMEWORKS | _SERVICES)
            return [member for each in own for name, member in vars(each).items() if name[:4] != "_abc"]
    return _attributes_of(thing)


def _attributes_of(thing: Any) -> list[Any]:
    kind = type(thing)
    if isinstance(thing, Iterator) and _package_of(kind) != "_io":
        raise _Opaque
    if not _is_looked_into(thing):
        return []
    slots = (
        member.__name__
        for each in kind.__mro__
        for member in vars(each).values()
        if isinstance(member, types.MemberDescriptorType)
    )
    return [kind, *getattr(thing, "__dict__", {}).values(), *(getattr(thing, name, None) for name in slots)]


def _is_looked_into(thing: Any) -> bool:
    holds_state = isinstance(thing, nn.Module) or hasattr(type(thing), "state_dict")
    holds_state |= str(type(thing).__module__).startswith(_COMMUNICATION_HOOKS)
    return holds_state or _package_of(type(thing)) not in _FRAMEWORKS | _SERVICES


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]  # Cython's metatype has a descriptor there


def _reached_by(function: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in cells_of(function)]
    if function.__code__.co_filename.startswith(_INSTALLED):
        return cells
    names = _names_in(function)
    reached = [*cells, function.__defaults__, vars(function), *map(function.__globals__.get, names)]
    modules: list[Any] = []
    for each in reached:  # as in `settings.steps += 1`, where it grows
        if _is_the_scripts_module(each) and each not in modules:
            modules.append(each)
            reached += map(vars(each).get, names)
    return reached


def _names_in(function: types.FunctionType) -> list[str]:
    """Return its globals and attributes, with those of the functions and comprehensions inside it."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return list(dict.fromkeys(name for code in codes for name in code.co_names))


def _is_the_scripts_module(thing: Any) -> bool:
    return isinstance(thing, types.ModuleType) and not (
        vars(thing).get("__file__") or _INSTALLED[0]
    ).startswith(_INSTALLED)
