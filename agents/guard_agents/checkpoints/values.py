"""Turns a tree of Python values into JSON and back, exactly, and without running code from it.

JSON's own values stand for themselves. Any other value is an object with one member, `{tag: content}`.
"""

import base64
import copy
import dataclasses
import enum
import math
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from guard_agents.checkpoints.composites import COMPOSITES
from guard_agents.checkpoints.scalars import SCALAR_TAGS, SCALARS
from guard_agents.tensors.shards import Shard

TreePath = tuple[Any, ...]
ABSENT: Any = object()
"""Stands for a value that was left out, or that the live tree does not have."""

_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_MAPPING_TAGS = {kind: tag for tag, kind in _MAPPINGS.items()}
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict, Counter)}
_LARGEST_PLAIN_INT = 2**53
_LARGEST_INLINE_BYTES = 4096


def dotted(path: TreePath) -> str:
    return ".".join(map(str, path))


def is_dense(value: Any) -> bool:
    """Whether the value is a tensor whose own memory holds its elements."""
    if (
        not isinstance(value, torch.Tensor)
        or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        return False
    unusual = value.is_quantized or value.is_meta or value.is_nested or torch.nn.parameter.is_lazy(value)
    return value.layout is torch.strided and not unusual


class Encoder:
    """`place` is handed each tensor or Shard, and returns the JSON that stands for it."""

    def __init__(self, place: Callable[[torch.Tensor | Shard, TreePath], Any]) -> None:
        self.left_out: dict[str, str] = {}
        """The type of each value that could not be stored, by its path."""
        self._place = place
        self._enclosing: set[int] = set()

    def encode(self, value: Any, path: TreePath = ()) -> Any:
        kind = type(value)
        if (
            value is None
            or kind in (str, bool)
            or (kind is int and abs(value) <= _LARGEST_PLAIN_INT)
            or (kind is float and math.isfinite(value))
        ):
            return value
        if kind in SCALAR_TAGS:
            return {SCALAR_TAGS[kind]: SCALARS[SCALAR_TAGS[kind]].encode(value)}
        if is_dense(value.values if kind is Shard else value):
            return {"tensor": self._place(value, path)}
        if id(value) in self._enclosing:
            return self._leave_out(value, path)
        self._enclosing.add(id(value))
        encoded = self._encode_container(value, path)
        self._enclosing.remove(id(value))
        return encoded

    def _encode_container(self, value: Any, path: TreePath) -> Any:
        kind = type(value)
        if kind is list:
            return self._items(value, path)
        if kind is tuple:
            return {"tuple": self._items(value, path)}
        if kind is bytes:
            if len(value) <= _LARGEST_INLINE_BYTES:
                return {"bytes": base64.b64encode(value).decode()}
            return {"bytes": self.encode(torch.frombuffer(bytearray(value), dtype=torch.uint8), path)}
        if kind in _MAPPING_TAGS:
            return self._mapping(_MAPPING_TAGS[kind], value, path)
        if kind is defaultdict:
            factory = next(
                (name for name, known in _FACTORIES.items() if known is value.default_factory), None
            )
            return {"default_dict": [factory, self._mapping("dict", value, path)]}
        for tag, composite in COMPOSITES.items():
            if composite.matches(value):
                return self._whole_or_nothing(tag, value, composite.split(value), path)
        if (fields := _fields_of(value)) is not None:
            return {"instance": [kind.__module__, kind.__qualname__, self.encode(fields, path)]}
        return self._leave_out(value, path)

    def _items(self, items: Any, path: TreePath) -> list[Any]:
        return [self.encode(item, (*path, index)) for index, item in enumerate(items)]

    def _mapping(self, tag: str, mapping: Mapping[Any, Any], path: TreePath) -> Any:
        missed = len(self.left_out)
        keys = [self.encode(key, (*path, "<key>")) for key in mapping]
        if len(self.left_out) > missed:
            return self._leave_out(mapping, path)
        values = [self.encode(value, (*path, key)) for key, value in mapping.items()]
        return {tag: list(map(list, zip(keys, values, strict=True)))}

    def _whole_or_nothing(self, tag: str, value: Any, parts: Any, path: TreePath) -> Any:
        missed = len(self.left_out)
        encoded = self.encode(parts, path)
        # The live value can fill in a named field, but not an unnamed member of a set.
        return {tag: encoded} if len(self.left_out) == missed or type(parts) is dict else {"left_out": tag}

    def _leave_out(self, value: Any, path: TreePath) -> Any:
        self.left_out[dotted(path)] = type(value).__name__
        return {"left_out": type(value).__name__}


def _fields_of(value: Any) -> Any:
    """The contents of an enum member, a named tuple, a dataclass or a subclass of dict; else None."""
    if isinstance(value, enum.Enum):
        return value.name if value.name in type(value).__members__ else None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(value)
    if isinstance(value, dict):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Shard):
        named = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return named | getattr(value, "__dict__", {})
    return None


class Decoder:
    """`fetch` gets what `place` returned, the path, and the live value there; it returns the tensor.

    If it returns a stand-in, `realize` must turn the stand-ins in a value into tensors.
    """

    def __init__(
        self, fetch: Callable[[Any, TreePath, Any], Any], realize: Callable[[Any], Any] | None = None
    ) -> None:
        self._fetch = fetch
        self._realize = realize or (lambda value: value)

    def decode(self, node: Any, like: Any = ABSENT, path: TreePath = ()) -> Any:
        if isinstance(node, list):
            items = (
                self.decode(item, _child(like, index), (*path, index)) for index, item in enumerate(node)
            )
            return [None if item is ABSENT else item for item in items]
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        if tag in SCALARS:
            return SCALARS[tag].decode(content)
        if tag in COMPOSITES:
            composite = COMPOSITES[tag]
            live_parts = composite.split(like) if composite.matches(like) else ABSENT
            return composite.join(self._realize(self.decode(content, live_parts, path)))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](self._pairs(content, like, path))
        return self._decode_special(tag, content, like, path)

    def _decode_special(self, tag: str, content: Any, like: Any, path: TreePath) -> Any:
        match tag:
            case "tensor":
                return self._fetch(content, path, like)
            case "tuple":
                return tuple(self.decode(content, like, path))
            case "bytes" if isinstance(content, str):
                return base64.b64decode(content)
            case "bytes":
                return self._realize(self.decode(content, ABSENT, path)).numpy().tobytes()
            case "default_dict":
                factory = _FACTORIES.get(content[0]) or getattr(like, "default_factory", None)
                return defaultdict(factory, self.decode(content[1], like, path))
            case "instance":
                module, name, fields = content
                kind = type(like) if type(like).__qualname__ == name else _loaded_class(module, name)
                return _instance(kind, self.decode(fields, _fields_of(like), path), like)
            case "left_out":
                return like
        raise ValueError(f"unknown tag {tag!r}")

    def _pairs(self, pairs: list[Any], like: Any, path: TreePath) -> dict[Any, Any]:
        decoded = {}
        for key_node, node in pairs:
            key = self.decode(key_node, ABSENT, (*path, "<key>"))
            value = self.decode(node, _child(like, key), (*path, key))
            if value is not ABSENT:
                decoded[key] = value
        return decoded


def _child(like: Any, key: Any) -> Any:
    if isinstance(like, Mapping):
        return like.get(key, ABSENT)
    if isinstance(like, list | tuple) and isinstance(key, int) and 0 <= key < len(like):
        return like[key]
    return ABSENT


def _loaded_class(module: str, name: str) -> type:
    """Looks only among the modules that the program has imported itself."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else object


def _instance(kind: type, fields: Any, like: Any) -> Any:
    """Fills a class of plain data without calling it. Failing that, gives the live value or the data."""
    if issubclass(kind, enum.Enum) and fields in kind.__members__:
        return kind.__members__[fields]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, fields)
    if issubclass(kind, dict) and type(like) is kind:
        filled = copy.copy(like)
        filled.clear()
        filled.update(fields)
        return filled
    if dataclasses.is_dataclass(kind) and not issubclass(kind, dict) and not hasattr(kind, "__del__"):
        instance = object.__new__(kind)
        for name, value in fields.items():
            object.__setattr__(instance, name, value)
        return instance
    return fields if like is ABSENT or isinstance(like, dict) else like
