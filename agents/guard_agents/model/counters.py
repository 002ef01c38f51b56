"""Numbers that modules keep in plain attributes and change as they run, such as a count of their passes."""

from collections import deque
from itertools import compress
from operator import is_not, ne
from typing import Any

import torch
from torch import nn

from guard_agents.model.watched import Watched
from guard_agents.torch_internals.modules import own_parameters
from guard_agents.torch_internals.tensors import versions

Numbers = dict[str, dict[str, Any]]
"""By the module's key, and then by the attribute's name."""
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_KINDS = (int, float)
"""Not `bool`: a flag often stands for work that cannot be taken back, such as a hook that was added."""


class ModuleNumbers:
    """The numbers of the modules that are not torch's own, as they were at the last `capture`."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._modules: dict[str, nn.Module] | None = None
        self._keys: list[str] = []
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._owners: list[str] = []
        self._weights: list[torch.Tensor] = []
        self._versions: list[int] = []

    def survey(self) -> None:
        """Have the next `capture` find the attributes anew."""
        self._modules = None

    def capture(self) -> None:
        """It runs before every step, so no line of Python runs for each number."""
        if self._modules is not self._watched.modules:
            self._find()
        self._values = self._read()
        self._versions = versions(self._weights)

    def follow_written_weights(self) -> None:
        """Capture anew the numbers of each module whose own weights have been written to.

        A module may set its weights once a count is reached. If a step were taken back without them, and the
        count went back, it would set them a second time.
        """
        present = versions(self._weights)
        written = set(compress(self._owners, map(ne, present, self._versions)))
        self._versions = present
        for place, (key, value) in enumerate(zip(self._keys, self._read(), strict=True)):
            if key in written:
                self._values[place] = value

    def changed(self) -> Numbers:
        """Return the captured value of each number that is another number now."""
        present = self._read()
        found: Numbers = {}
        for place in compress(range(len(present)), map(is_not, present, self._values)):
            before = self._values[place]
            now = present[place]
            if type(before) in _KINDS and type(now) in _KINDS and before != now:
                found.setdefault(self._keys[place], {})[self._names[place]] = before
        return found

    def _read(self) -> list[Any]:
        return list(map(dict.get, self._tables, self._names))

    def _find(self) -> None:
        self._modules = self._watched.modules
        slots = [
            (key, vars(module), name)
            for key, module in self._modules.items()
            if _has_code_of_its_own(module)
            for name, value in vars(module).items()
            if type(value) in _KINDS
        ]
        self._keys = [key for key, _, _ in slots]
        self._tables = [table for _, table, _ in slots]
        self._names = [name for _, _, name in slots]
        owned = [
            (key, weight)
            for key in dict.fromkeys(self._keys)
            for weight in own_parameters(self._modules[key]).values()
            if weight is not None and id(weight) in self._watched.key_of
        ]
        self._owners = [key for key, _ in owned]
        self._weights = [weight for _, weight in owned]


class StepCounters:
    """The numbers that steps have been seen to change, as a part of the run's state.

    One that only the loop's body sets is left out, since a replay of the steps would not set it again. So are
    those of a module that has changed other objects too, since a length is of no use without its cache.
    """

    def __init__(self, watched: Watched, numbers: ModuleNumbers) -> None:
        """The undo captures `numbers` before each step."""
        self._watched = watched
        self._numbers = numbers
        self._first: Numbers = {}
        """Each one's value before any step changed it."""
        self._objects = {key: _objects_of(module) for key, module in watched.modules.items()}

    def after_step(self) -> None:
        for key, before in self._numbers.changed().items():
            self._first[key] = before | self._first.get(key, {})

    def state_dict(self) -> Numbers:
        return {key: self._present(key) for key in self._first if self._only_counts(key)}

    def load_state_dict(self, saved: Numbers) -> None:
        """Call this after the models are loaded, since a module may set its counter as it loads."""
        modules = self._watched.modules
        for key in filter(self._only_counts, saved.keys() | self._first.keys()):
            values = self._first.get(key, {}) | saved.get(key, {})
            self._first[key] = values | self._first.get(key, {})
            vars(modules[key]).update(values)

    def _only_counts(self, key: str) -> bool:
        module = self._watched.modules.get(key)
        if module is None:
            return False
        objects = _objects_of(module)
        return objects == self._objects.setdefault(key, objects)

    def _present(self, key: str) -> dict[str, Any]:
        attributes = vars(self._watched.modules[key])
        return {name: attributes[name] for name in self._first[key] if type(attributes.get(name)) in _KINDS}


def _objects_of(module: nn.Module) -> dict[str, tuple[int, int]]:
    """Return the identity and the length of each attribute that is an object. It keeps none alive."""
    return {
        name: (id(value), len(value) if isinstance(value, list | dict | set | deque) else 0)
        for name, value in vars(module).items()
        if name not in OF_EVERY_MODULE and not isinstance(value, int | float | str | None)
    }


def _has_code_of_its_own(module: nn.Module) -> bool:
    """FSDP2 and parametrizations give a module a subclass that is torch's, so the bases count too."""
    packages = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    return bool(packages - {"torch", "builtins", "typing", "abc"})
