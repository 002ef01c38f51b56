"""What a sampler carries from epoch to epoch, such as a list that it shuffles in place or a generator."""

import io
import pickle
import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

_MOST_BYTES = 16 * 2**20
"""Of one attribute. A larger one is left as it is."""


class SamplerState:
    """The plain attributes of a loader's samplers, by the sampler's place and the attribute's name."""

    def __init__(self, samplers: Sequence[Any], dataset: Any) -> None:
        self.samplers = samplers
        self._slots = {
            f"{place}.{name}": (sampler, name)
            for place, sampler in enumerate(samplers)
            for name, value in getattr(sampler, "__dict__", {}).items()
            if value is not dataset
        }
        self._first = self._encoded()
        self._slots = {key: slot for key, slot in self._slots.items() if key in self._first}
        self._at_opening = self._first
        self._moved_by_drawing: set[str] | None = None

    def at_opening(self) -> dict[str, bytes]:
        """Return the attributes that are no longer as the script made them. Call it before an epoch."""
        self._at_opening = self._encoded()
        return {key: value for key, value in self._at_opening.items() if value != self._first[key]}

    def note_first_draw(self) -> None:
        moved = {key for key, value in self._encoded().items() if value != self._at_opening.get(key)}
        self._moved_by_drawing = moved | (self._moved_by_drawing or set())

    def put_back(self, changed: dict[str, bytes]) -> None:
        """Restore what `at_opening` gave.

        A sampler that has been drawn from gets back only what drawing changes. The rest is the script's.
        """
        now = self._encoded()
        for key, (sampler, name) in self._slots.items():
            wanted = changed.get(key, self._first[key])
            is_ours = self._moved_by_drawing is None or key in self._moved_by_drawing
            if is_ours and now.get(key) != wanted:
                _assign(sampler, name, _PlainUnpickler(io.BytesIO(wanted)).load())
        self._at_opening = self._encoded()

    def _encoded(self) -> dict[str, bytes]:
        encoded = {}
        for key, (sampler, name) in self._slots.items():
            file = _SmallFile()
            try:
                _PlainPickler(file, protocol=4).dump(vars(sampler).get(name))
            except (_NotPlain, RecursionError):
                continue
            encoded[key] = file.getvalue()
        return encoded


def _assign(sampler: Any, name: str, value: Any) -> None:
    """In place where that is possible, since the script may hold the object too."""
    live = vars(sampler).get(name)
    if type(live) is not type(value):
        vars(sampler)[name] = value
    elif isinstance(live, list):
        live[:] = value
    elif isinstance(live, dict):
        live.clear()
        live.update(value)
    elif isinstance(live, random.Random):
        live.setstate(value.getstate())
    elif isinstance(live, np.random.Generator):
        live.bit_generator.state = value.bit_generator.state
    elif isinstance(live, np.random.RandomState | torch.Generator):
        live.set_state(value.get_state())
    else:
        vars(sampler)[name] = value


class _NotPlain(Exception):
    """The value holds an object of another kind, or is too large."""


class _SmallFile(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + len(content) > _MOST_BYTES:
            raise _NotPlain
        return super().write(content)


class _PlainPickler(pickle.Pickler):
    """Writes what is not built in as a call of `_rebuild`, the one function that reading may call."""

    def reducer_override(self, value: Any) -> Any:
        if value is _rebuild:
            return NotImplemented
        return _rebuild, _taken_apart(value)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _rebuild


def _taken_apart(value: Any) -> tuple[str, Any]:
    kind = type(value)
    is_array = kind is np.ndarray or isinstance(value, np.generic)
    if is_array and value.dtype.kind in "biuf" and value.nbytes <= _MOST_BYTES:
        return "array", (value.tobytes(), value.dtype.str, value.shape)
    if kind is torch.Tensor and value.is_cpu and not value.requires_grad:
        try:
            return "tensor", value.numpy()
        except TypeError:
            raise _NotPlain from None
    if kind is deque:
        return "deque", (list(value), value.maxlen)
    if kind is defaultdict and value.default_factory is list:
        return "lists", dict(value)
    if kind is random.Random:
        return "python", value.getstate()
    if kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
        return "pcg64", value.bit_generator.state
    if kind is np.random.RandomState:
        return "mt19937", value.get_state()
    if kind is torch.Generator and value.device.type == "cpu":
        return "torch", value.get_state()
    raise _NotPlain


def _python_generator(state: Any) -> random.Random:
    generator = random.Random(0)
    generator.setstate(state)
    return generator


def _pcg64_generator(state: Any) -> np.random.Generator:
    generator = np.random.default_rng(0)
    generator.bit_generator.state = state
    return generator


def _mt19937_generator(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState(0)
    generator.set_state(state)
    return generator


def _array(parts: Any) -> Any:
    content, dtype, shape = parts
    return np.frombuffer(content, dtype).reshape(shape).copy()[()]


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "array": _array,
    "tensor": torch.tensor,
    "deque": lambda parts: deque(*parts),
    "lists": lambda items: defaultdict(list, items),
    "python": _python_generator,
    "pcg64": _pcg64_generator,
    "mt19937": _mt19937_generator,
    "torch": lambda state: torch.Generator().set_state(state),
}
"""Their names are part of the checkpoint format."""


def _rebuild(kind: str, parts: Any) -> Any:
    return _BUILDERS[kind](parts)
