"""Turns records into protobuf bytes and back, by the names of their classes and fields.

It walks the fields itself, since protobuf's `json_format` takes twice as long to read a heartbeat and six
times as long to write one.
"""

from functools import cache
from typing import Any, NamedTuple, TypeVar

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
    """Return valid Unicode within the limit. Both ends stay, since a stack's point is at its end."""
    if len(text) > limit:
        half = (limit - 5) // 2
        text = f"{text[:half]} ... {text[-half:]}"
    return text.encode(errors="replace").decode()


class _Field(NamedTuple):
    name: str
    is_repeated: bool
    is_message: bool
    is_optional: bool


@cache
def _fields_of(descriptor: Descriptor) -> list[_Field]:
    empty = getattr(coordinator_pb2, descriptor.name)()
    return [
        _Field(
            name=field.name,
            is_repeated=hasattr(getattr(empty, field.name), "extend"),
            is_message=bool(field.message_type),
            is_optional=field.has_presence,
        )
        for field in descriptor.fields
    ]


def _fill(message: Any, record: object) -> None:
    message.SetInParent()
    for name, is_repeated, is_message, _ in _fields_of(message.DESCRIPTOR):
        value = getattr(record, name)
        if value is None:
            continue
        if is_repeated and is_message:
            for item in value:
                _fill(getattr(message, name).add(), item)
        elif is_repeated:
            getattr(message, name).extend(_scalar(name, item) for item in value)
        elif is_message:
            _fill(getattr(message, name), value)
        else:
            setattr(message, name, _scalar(name, value))


def _scalar(name: str, value: Any) -> Any:
    return clip(value) if isinstance(value, str) and not name.endswith("_json") else value


def _read(message: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, is_repeated, is_message, is_optional in _fields_of(message.DESCRIPTOR):
        if is_optional and not message.HasField(name):
            fields[name] = None
        elif is_repeated and is_message:
            fields[name] = [_read(item) for item in getattr(message, name)]
        elif is_repeated:
            fields[name] = list(getattr(message, name))
        elif is_message:
            fields[name] = _read(getattr(message, name))
        else:
            fields[name] = getattr(message, name)
    return fields
