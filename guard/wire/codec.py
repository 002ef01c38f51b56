"""Turns records into protobuf bytes and back, by the names of their classes and fields."""

from functools import cache
from typing import Any, TypeVar

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message
from pydantic import ValidationError

from guard.errors import UsageError
from guard.records import Record
from guard.wire import coordinator_pb2, limits

R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    message: Message = getattr(coordinator_pb2, type(record).__name__)()
    _fill(message, record)
    return message.SerializeToString()


def decode(kind: type[R], data: bytes) -> R:
    try:
        return kind.model_validate(_read(getattr(coordinator_pb2, kind.__name__).FromString(data)))
    except DecodeError:
        raise UsageError(f"malformed {kind.__name__}: not a protobuf message of that type") from None
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise UsageError(f"malformed {kind.__name__}: {field}: {problem['msg']:.200}") from None


def clip(text: str, limit: int = limits.TEXT_CHARS) -> str:
    """Valid Unicode within the limit. Both ends stay: a message starts with its point, a stack ends in it."""
    if len(text) > limit:
        half = (limit - 5) // 2
        text = f"{text[:half]} ... {text[-half:]}"
    return text.encode(errors="replace").decode()


@cache
def _layout(descriptor: Descriptor) -> list[tuple[str, bool, bool, bool]]:
    """For each field: its name, and whether it is repeated, is a message, and can be absent."""
    empty = getattr(coordinator_pb2, descriptor.name)()
    return [
        (
            field.name,
            hasattr(getattr(empty, field.name), "extend"),
            bool(field.message_type),
            field.has_presence,
        )
        for field in descriptor.fields
    ]


def _fill(message: Any, record: object) -> None:
    message.SetInParent()
    for name, repeated, nested, _ in _layout(message.DESCRIPTOR):
        value = getattr(record, name)
        if value is None:
            continue
        if repeated and nested:
            for item in value:
                _fill(getattr(message, name).add(), item)
        elif repeated:
            getattr(message, name).extend(_scalar(name, item) for item in value)
        elif nested:
            _fill(getattr(message, name), value)
        else:
            setattr(message, name, _scalar(name, value))


def _scalar(name: str, value: Any) -> Any:
    return clip(value) if isinstance(value, str) and not name.endswith("_json") else value


def _read(message: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, repeated, nested, optional in _layout(message.DESCRIPTOR):
        if optional and not message.HasField(name):
            fields[name] = None
        elif repeated:
            fields[name] = [_read(item) if nested else item for item in getattr(message, name)]
        else:
            fields[name] = _read(getattr(message, name)) if nested else getattr(message, name)
    return fields
