"""Stepping in around the call of a module or of compiled code, without making anything recompile."""

import gc
import sys
import traceback
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from guard_agents.torch_internals.compiler import has_compiled_code


class CompiledFunction:
    """What `torch.compile` returned for a function, or keeps inside a compiled module."""

    def __init__(self, wrapper: FunctionType) -> None:
        self.wrapper = wrapper
        self._cell = _cells(wrapper)["fn"]
        self.original = self._cell.cell_contents

    def intercept(self, enter: Callable[..., Any], leave: Callable[[Any, Any], None]) -> None:
        """Calls `enter(args, kwargs)` before each call, and then `leave(what that returned, the result)`.

        Both run outside the compiler's sight. The result is None if the call raised.
        """
        original = self.original
        before, after = torch.compiler.disable(enter), torch.compiler.disable(leave)

        def around(*args: Any, **kwargs: Any) -> Any:
            entered = before(args, kwargs)
            result = None
            try:
                result = original(*args, **kwargs)
                return result
            finally:
                after(entered, result)

        torch._dynamo.eval_frame.skip_code(around.__code__)
        self._cell.cell_contents = around

    def release(self) -> None:
        self._cell.cell_contents = self.original


def compiled_functions(
    functions: Callable[[], Iterable[FunctionType]], modules: Iterable[nn.Module]
) -> list[CompiledFunction]:
    """Those among all live `functions`. What `gc.freeze` hides is looked for in the `modules`."""
    if not has_compiled_code():
        return []
    candidates: list[Any] = list(functions())
    if gc.get_freeze_count():  # and in Python modules, for a decorated function
        for owner in (*modules, *sys.modules.values()):
            if isinstance(owner, nn.Module) or type(owner) is ModuleType:
                candidates += list(vars(owner).values())
    found = {id(each): CompiledFunction(each) for each in candidates if _is_compiled_function(each)}
    return list(found.values())


def _is_compiled_function(thing: Any) -> bool:
    if type(thing) is not FunctionType or "_torchdynamo_orig_callable" not in vars(thing):
        return False
    cells = _cells(thing)
    return {"fn", "callback"} <= cells.keys() and bool(cells["callback"].cell_contents)


def is_called_from(functions: Iterable[CompiledFunction]) -> bool:
    codes = {function.wrapper.__code__ for function in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe()))


def has_cuda_graphs() -> bool:
    """Whether compiled code may overwrite its last outputs, which the script can still hold, when it runs."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return trees is not None and bool(getattr(trees.local, "tree_manager_containers", None))


def can_intercept(module: nn.Module) -> bool:
    """Not after `module.compile()`, which makes its call a `CompiledFunction`."""
    return module._compiled_call_impl is None


def intercept_module(module: nn.Module, call: Callable[..., Any]) -> None:
    """Has `call` run in place of the module's hooks and `forward`."""
    vars(module)["_compiled_call_impl"] = call


def release_module(module: nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)


def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Runs its hooks and `forward`, even while it is intercepted."""
    return module._call_impl(*args, **kwargs)


def switch_mode(mode: TorchFunctionMode, *, on: bool) -> None:
    """Unlike `with mode`, this copes with modes that the script has entered meanwhile."""
    stack = _get_current_function_mode_stack()
    if on == any(each is mode for each in stack):
        return
    for _ in stack:
        _pop_mode()
    others = [each for each in stack if each is not mode]
    # `torch.set_default_device` expects its own mode at the bottom, and a `with` its own on top.
    default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    if on:
        others.insert(int(bool(others) and others[0] is default_device), mode)
    for each in others:
        _push_mode(each)


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
