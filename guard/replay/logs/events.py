"""Reads the scalars of TensorBoard event files."""

import struct
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from guard.errors import UsageError
from guard.replay.logs.table import Table

_HEADER = struct.Struct("<8sI")
_CHECKSUM_BYTES = 4


def is_event_file(path: Path, content: bytes) -> bool:
    """By the version that a writer puts first, or by its name and the high bytes of a record's length."""
    return b"brain.Event:" in content[:64] or ("tfevents" in path.name and content[4:8] == bytes(4))


def read_events(files: Iterable[bytes], table: Table) -> None:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
    except ImportError:
        raise UsageError("reading event files needs: pip install 'training-guard[tensorboard]'") from None

    table.format, table.row_word = "TensorBoard events", "event"
    event, row = Event(), 0
    for content in files:
        for record in _records(content, table):
            row += 1
            try:
                event.ParseFromString(record)
            except DecodeError:
                raise UsageError(f"event {row} is damaged") from None
            scalars = [(v.tag, _scalar(v)) for v in event.summary.value if table.column(v.tag) is not None]
            if scalars:
                table.add_record(row, {**dict(scalars), "step": event.step})


def _records(content: bytes, table: Table) -> Iterator[bytes]:
    """TensorBoard's own reader checksums every byte in Python, which takes minutes on a long run."""
    position = 0
    while position < len(content):
        length = _length_at(content, position) if position + _HEADER.size <= len(content) else None
        start = position + _HEADER.size
        if length is None or start + length + _CHECKSUM_BYTES > len(content):
            table.notes.append(
                f"Ignored the last {len(content) - position:,} bytes, which are cut or damaged."
            )
            return
        yield content[start : start + length]
        position = start + length + _CHECKSUM_BYTES


def _length_at(content: bytes, position: int) -> int | None:
    length, checksum = _HEADER.unpack_from(content, position)
    return int.from_bytes(length, "little") if _masked_crc(length) == checksum else None


@lru_cache(maxsize=1024)
def _masked_crc(data: bytes) -> int:
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    return int(masked_crc32c(data))


def _scalar(value: Any) -> float | None:
    """PyTorch writes a plain float; TensorFlow 2 and `new_style=True` write a tensor of one element."""
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return float(value.simple_value)
    if kind != "tensor" or any(dimension.size != 1 for dimension in value.tensor.tensor_shape.dim):
        return None
    from tensorboard.util.tensor_util import make_ndarray

    array = make_ndarray(value.tensor)
    return float(array.item()) if array.dtype.kind in "fiu" else None
