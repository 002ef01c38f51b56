"""JSON forms of the values that hold no other values."""

import datetime
import decimal
import fractions
import pathlib
import struct
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class ScalarCodec(NamedTuple):
    kind: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_constant(name: str, kind: type) -> Any:
    constant = vars(torch).get(name)
    if not isinstance(constant, kind):
        raise ValueError(f"this release of torch has no {kind.__name__} {name!r}")
    return constant


def _bits(number: float) -> str:
    return struct.pack(">d", number).hex()


def _float(bits: str) -> float:
    return float(struct.unpack(">d", bytes.fromhex(bits))[0])


def _iso(kind: Any) -> ScalarCodec:
    return ScalarCodec(kind, kind.isoformat, kind.fromisoformat)


def _text(kind: type) -> ScalarCodec:
    return ScalarCodec(kind, str, kind)


SCALARS: dict[str, ScalarCodec] = {
    "int": ScalarCodec(int, hex, lambda text: int(text, 16)),
    "float": ScalarCodec(float, _bits, _float),
    "complex": ScalarCodec(
        complex, lambda z: [_bits(z.real), _bits(z.imag)], lambda z: complex(*map(_float, z))
    ),
    "range": ScalarCodec(range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    "decimal": _text(decimal.Decimal),
    "fraction": _text(fractions.Fraction),
    "uuid": _text(uuid.UUID),
    "path": _text(type(pathlib.Path())),
    "posix_path": _text(pathlib.PurePosixPath),
    "date": _iso(datetime.date),
    "time": _iso(datetime.time),
    "datetime": _iso(datetime.datetime),
    "timedelta": ScalarCodec(
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "size": ScalarCodec(torch.Size, list, torch.Size),
    "device": _text(torch.device),
    "dtype": ScalarCodec(torch.dtype, dtype_name, lambda name: torch_constant(name, torch.dtype)),
    "qscheme": ScalarCodec(torch.qscheme, dtype_name, lambda name: torch_constant(name, torch.qscheme)),
}
SCALAR_TAGS = {codec.kind: tag for tag, codec in SCALARS.items()}
