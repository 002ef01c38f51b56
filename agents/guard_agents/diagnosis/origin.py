"""Where a bad value was born, and the reading of the operation that made it."""

import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch

import guard_agents
from guard.causes import CAUSES
from guard.records import Phase, Record
from guard_agents.tensors.norms import plain_values

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(guard_agents.__file__).parent), "<frozen")
_SHOWN_ROWS = 5


class Origin(Record):
    phase: Phase
    key: str | None = None
    """Of the module, or of the tensor when `operation` is None."""
    operation: str | None = None
    source: str | None = None
    value: str = "NaN"
    detail: str = ""
    cause: str | None = None
    meant: bool = False
    """An infinity that someone wrote on purpose, as in a mask. It is to blame only if nothing else is."""
    foreign: bool = False
    """The value came from outside the probe's sight, such as from another rank."""


def users_line() -> str | None:
    """The innermost frame that is neither PyTorch's nor ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame and f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def operation_name(name: str) -> str:
    """As users know it: `_softmax` and `SoftmaxBackward0` are both `softmax`."""
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", re.sub(r"Backward\d*$", "", name)).lower()
    name = name.strip("_").removesuffix("_forward")
    return "cast" if name == "to_copy" else name


def spelt(tensor: torch.Tensor) -> str:
    values = plain_values(tensor)
    return "NaN" if values.isnan().any() else "inf" if values.isposinf().any() else "-inf"


def bad_rows(tensor: torch.Tensor) -> str:
    if tensor.dim() == 0 or tensor.layout is not torch.strided:
        return ""
    rows = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero().flatten().tolist()
    shown = ", ".join(map(str, rows[:_SHOWN_ROWS]))
    more = f" and {len(rows) - _SHOWN_ROWS} more" if len(rows) > _SHOWN_ROWS else ""
    return f"in row{'s' * (len(rows) > 1)} {shown}{more} of {len(tensor)}"


def explain(
    operation: str, kernel: str, args: Sequence[Any], output: torch.Tensor, backward: bool
) -> tuple[str, str]:
    """The cause and a detail, for a kernel that made a bad value of sound ones.

    In the backward pass, `operation` is the forward one whose derivative the kernel is part of.
    """
    tensors = [plain_values(arg) for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point()]
    divides = kernel == "div" and len(args) > 1 and isinstance(args[1], torch.Tensor)
    operand = plain_values(args[1]) if divides else tensors[0] if tensors else None
    known = [
        name
        for name, cause in CAUSES.items()
        if operation in cause.operations and cause.in_backward == backward
    ]
    zeros = "" if operand is None else _zeros_in(operand)
    largest = max(
        (float(tensor.abs().nan_to_num(0, 0, 0).max()) for tensor in tensors if tensor.numel()), default=0.0
    )
    made_nan = spelt(output) == "NaN"
    if zeros and (cause := next((each for each in known if each.endswith(("_zero", "branch"))), None)):
        is_divisor = divides and operation == "div"
        return cause, f"its {'divisor' if is_divisor else 'input'} is exactly 0 {zeros}"
    is_signed = operand is not None and operand.is_floating_point() and bool((operand < 0).any())
    if (
        not backward
        and made_nan
        and is_signed
        and kernel in ("log", "log2", "log10", "log1p", "pow", "sqrt", "rsqrt")
    ):
        assert operand is not None
        return "outside_domain", f"its input goes down to {float(operand.min()):.3g}"
    if largest < math.sqrt(torch.finfo(output.dtype).max) or operation.startswith("exp"):
        if cause := next((each for each in known if not each.endswith("_zero")), None):
            return cause, f"its input reaches {largest:.3g}" if cause == "exp_overflow" else ""
        if made_nan:
            return "", ""
    return "half_overflow" if output.dtype is torch.float16 else "overflow", f"its inputs reach {largest:.3g}"


def _zeros_in(tensor: torch.Tensor) -> str:
    zero = tensor == 0
    if not zero.any():
        return ""
    if zero.dim() < 2:
        return f"in {int(zero.sum())} of {zero.numel()} places" if zero.numel() > 1 else "here"
    count = int(zero.transpose(0, 1).reshape(zero.shape[1], -1).any(1).sum())
    if zero.shape[1] == 1:
        count = int(zero.reshape(len(zero), -1).any(1).sum())
        return f"in {count} of {len(zero)} rows"
    return f"in {count} of {zero.shape[1]} channels"
