"""Runs the user's step in another precision than the one it asks for."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from guard.config import Precision
from guard_agents.tensors.norms import HALF_TYPES
from guard_agents.tensors.trees import copy_tree, same, tensors_in

DTYPES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_CAST_METHODS = (torch.Tensor.half, torch.Tensor.bfloat16)
_CONVERSIONS = frozenset({"to", "type_as", "copy_", "_has_compatible_shallow_copy_type"})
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

    def __init__(self, dtype: torch.dtype, *, only_in_training: bool = False) -> None:
        """With `only_in_training`, a call that no gradient flows through keeps the types that it asks for."""
        super().__init__()
        self._only_in_training = only_in_training
        self._dtype = dtype
        self._replaced = tuple(half for half in HALF_TYPES if half is not dtype)
        self.was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "backward" and hasattr(torch.overrides, "redispatch_function"):
            with self:  # activation checkpointing runs the forward pass again in here
                # torch names the wrapper that `guard exec` has put around it, and that has run already.
                own = inspect.unwrap(func) if func is torch.autograd.backward else func
                return torch.overrides.redispatch_function(own, types, args, kwargs)
        if self._only_in_training and self._is_left_alone(name, args, kwargs):
            return func(*args, **kwargs)
        if func in _CAST_METHODS:
            self.was_needed = True
            return args[0].to(self._dtype)
        if name in _ALIASING or "out" in kwargs or name.startswith(("_foreach", "_fused", "_amp")):
            return func(*args, **kwargs)
        in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        kept = 1 if in_place else 0
        args = (*args[:kept], *[self._widened(value) for value in args[kept:]])
        return func(*args, **{key: self._widened(value) for key, value in kwargs.items()})

    def _is_left_alone(self, name: str, args: Any, kwargs: Any) -> bool:
        """Not if its operands have mixed types, as when an evaluation hands half inputs to cast weights."""
        operands = [tensor for _, tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
            return False
        return name in _CONVERSIONS or len({tensor.dtype for tensor in operands}) < 2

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


@contextmanager
def imposed_autocast(
    model: nn.Module, dtype: torch.dtype, device: torch.device, *, may_hook_model: bool
) -> Iterator[None]:
    """Autocast a model whose caller does not, with outputs in fp32.

    Hooks on the model itself cost less than global ones, but would keep it from being pickled meanwhile.
    """
    regions: list[ExitStack | None] = []

    def enter(module: nn.Module, args: Any) -> None:
        if module is not model:
            return
        region = None if torch.is_autocast_enabled(device.type) else ExitStack()
        regions.append(region)
        if region is not None:
            region.enter_context(torch.autocast(device.type, dtype=dtype))

    def leave(module: nn.Module, args: Any, output: Any) -> Any:
        if module is not model or (region := regions.pop()) is None:
            return None
        region.close()
        return with_half_as(output, torch.float32)

    before = model.register_forward_pre_hook if may_hook_model else register_module_forward_pre_hook
    after = model.register_forward_hook if may_hook_model else register_module_forward_hook
    with before(enter), after(leave, always_call=True):
        yield


def with_half_as(value: Any, dtype: torch.dtype) -> Any:
    return copy_tree(value, lambda tensor: tensor.to(dtype) if tensor.dtype in HALF_TYPES else tensor, same)
