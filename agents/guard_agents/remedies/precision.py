"""Runs the user's step in another precision than the one it asks for."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from guard.config import Precision
from guard_agents.tensors.norms import HALF_TYPES
from guard_agents.tensors.trees import copy_tree, same

DTYPES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_CAST_METHODS = (torch.Tensor.half, torch.Tensor.bfloat16)
_ALIASING = frozenset({"__get__", "__set__", "__setitem__", "backward", "detach", "register_hook", "view"})


def available_precisions(device: torch.device) -> tuple[Precision, ...]:
    lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return ("fp16", "fp32") if lacks_bf16 else ("fp16", "bf16", "fp32")


@contextmanager
def overridden_autocast(dtype: torch.dtype) -> Iterator[None]:
    """Every autocast region that is entered meanwhile uses `dtype`, and for fp32 none is on.

    PyTorch has no hook for this. Replacing `__enter__` also reaches contexts that were built beforehand and
    those that activation checkpointing enters again, and it costs nothing per operation.
    """
    enter: Any = torch.autocast.__enter__

    def enter_overridden(region: torch.autocast) -> Any:
        entered = enter(region)
        if dtype is torch.float32:
            torch.set_autocast_enabled(region.device, False)
        else:
            torch.set_autocast_dtype(region.device, dtype)
        return entered

    torch.autocast.__enter__ = enter_overridden  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.autocast.__enter__ = enter  # type: ignore[method-assign]


class OverriddenCasts(TorchFunctionMode):
    """Turns the step's own casts to half precision into casts to `dtype`, and widens half operands."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._replaced = tuple(half for half in HALF_TYPES if half is not dtype)
        self.was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "backward" and hasattr(torch.overrides, "redispatch_function"):
            with self:  # activation checkpointing runs the forward pass again in here
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if func in _CAST_METHODS:
            self.was_needed = True
            return args[0].to(self._dtype)
        if name in _ALIASING or "out" in kwargs or name.startswith(("_foreach", "_fused", "_amp")):
            return func(*args, **kwargs)
        in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        kept = 1 if in_place else 0
        args = (*args[:kept], *[self._widened(value) for value in args[kept:]])
        return func(*args, **{key: self._widened(value) for key, value in kwargs.items()})

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype in self._replaced:
            self.was_needed = True
            return value.to(self._dtype)
        if isinstance(value, torch.dtype) and value in self._replaced:
            self.was_needed = True
            return self._dtype
        if type(value) is list or type(value) is tuple:
            return type(value)([self._widened(item) for item in value])
        return value


def impose_autocast(model: nn.Module, dtype: torch.dtype, device: torch.device) -> Callable[[], None]:
    """Autocast a model whose caller does not, with outputs in fp32. Returns the function that ends it."""
    regions: list[ExitStack | None] = []

    def enter(*_: Any) -> None:
        region = None if torch.is_autocast_enabled(device.type) else ExitStack()
        regions.append(region)
        if region is not None:
            region.enter_context(torch.autocast(device.type, dtype=dtype))

    def leave(module: nn.Module, args: Any, output: Any) -> Any:
        if (region := regions.pop()) is None:
            return None
        region.close()
        return with_half_as(output, torch.float32)

    handles = [model.register_forward_pre_hook(enter), model.register_forward_hook(leave, always_call=True)]

    def end() -> None:
        for handle in handles:
            handle.remove()

    return end


def with_half_as(value: Any, dtype: torch.dtype) -> Any:
    return copy_tree(value, lambda tensor: tensor.to(dtype) if tensor.dtype in HALF_TYPES else tensor, same)
