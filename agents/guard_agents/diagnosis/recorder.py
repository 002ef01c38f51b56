"""Records real steps as the script runs them. It changes no kernel and no bit."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from guard_agents.diagnosis.fidelity import Witness
from guard_agents.diagnosis.recording import BlackBox, Operands, Recording
from guard_agents.diagnosis.script_state import script_state
from guard_agents.model.heap import alive
from guard_agents.model.watched import Watched
from guard_agents.step.errors import quoted
from guard_agents.tensors.shards import is_sharded
from guard_agents.tensors.trees import copy_tree, same, tensors_in
from guard_agents.torch_internals import fsdp, interception
from guard_agents.torch_internals.tensors import versions

_WITH_A_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
"""In evaluation, these choose other kernels if anything watches their operations."""


class _OpenBox(NamedTuple):
    """A call of a black box that has yet to return."""

    recording: Recording
    function: Callable[..., Any]
    operands: Operands
    weight_versions: list[int]
    reach: list[Any] | None
    """What it can reach of the script's state. Only its first call in a step is checked for changes."""
    state_before: list[Any] | None


class Recorder(TorchFunctionMode):
    """Sees the script's calls of torch, and stays out of compiled code and of sharded modules.

    Each call of those is recorded as one black box, so nothing recompiles or runs eagerly.
    """

    def __init__(self, watched: Watched) -> None:
        super().__init__()
        self._watched = watched
        self._modules = list(
            {id(m): m for model in watched.models.values() for m in model.modules()}.values()
        )
        self._compiled = interception.compiled_functions(partial(alive, FunctionType), self._modules)
        self._sharded = {id(module) for module in self._modules if _holds_shards(module, watched)}
        self._boxed_modules = [
            module
            for module in self._modules
            if id(module) in self._sharded or isinstance(module, _WITH_A_FAST_PATH)
            if interception.can_intercept(module)
        ]
        self._recording: Recording | None = None
        self._checked: set[int] = set()
        self._thread = threading.get_ident()
        self._is_inside = False
        """A call that is recorded as a whole is running. A step may end and the next begin in there."""

    @contextmanager
    def recording(self, *, is_exact: bool = False) -> Iterator[Recording]:
        """Record the code inside. Call `finish` afterwards. An exact recording gets a `witness`."""
        watched = self._watched
        recording = Recording(watched.parameters | watched.buffers(), watched.device, is_exact=is_exact)
        self._recording = recording
        self._checked = set()
        for function in self._compiled:
            function.intercept(partial(self._enter_box, function.wrapper, function.original), self._leave_box)
        if not (self._is_inside or interception.is_called_from(self._compiled)):
            self._look(on=True)
        try:
            with self._witnessing(recording) if is_exact else nullcontext():
                yield recording
        finally:
            self._recording = None
            self._look(on=False)
            for function in self._compiled:
                function.release()

    @contextmanager
    def _witnessing(self, recording: Recording) -> Iterator[None]:
        def note() -> None:
            recording.witness = _noting(recording, Witness.of, self._watched)

        def before_update(_: object, args: Any, kwargs: Any) -> None:
            if not _has_closure(args, kwargs):
                note()

        def after_update(_: object, args: Any, kwargs: Any) -> None:
            if _has_closure(args, kwargs):  # the gradients were made inside the call
                note()

        with ExitStack() as hooks:
            for optimizer in self._watched.optimizers.values():
                hooks.enter_context(optimizer.register_step_pre_hook(before_update))
                hooks.enter_context(optimizer.register_step_post_hook(after_update))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # code that the script compiles just now
            return func(*args, **kwargs)
        recording = self._recording
        if recording is None or self._is_inside or threading.get_ident() != self._thread:
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") == "register_hook" and len(args) == 2 and not args[0].is_leaf:
            return func(args[0], recording.reversals.listening_to(args[1]))
        operands = _noting(recording, _operands_of, recording, func, args, kwargs)
        self._is_inside = True
        try:
            result = func(*args, **kwargs)
        finally:
            self._is_inside = False
        if operands is not None:
            is_assignment = getattr(func, "__name__", "") == "__setitem__"
            _noting(recording, recording.add_call, func, operands, args[0] if is_assignment else result)
        return result

    def _look(self, *, on: bool) -> None:
        """Compiled code checks both the modes and the modules, so it must meet neither of ours."""
        interception.switch_mode(self, on=on)
        for module in self._boxed_modules:
            if on:
                interception.intercept_module(module, partial(self._call_module, module))
            else:
                interception.release_module(module)

    def _call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module.training and id(module) not in self._sharded:
            return interception.call_module(module, *args, **kwargs)
        leave = self._enter_box(module, module, args, kwargs)
        result = None
        try:
            result = interception.call_module(module, *args, **kwargs)
            return result
        finally:
            self._leave_box(leave, result)

    def _enter_box(
        self, function: Callable[..., Any], code: Any, args: Any, kwargs: Any
    ) -> Callable[[Any], None] | None:
        """Returns what is to be done with the result. None inside another box, or in another thread."""
        recording = self._recording
        if recording is None or self._is_inside or threading.get_ident() != self._thread:
            return None
        self._is_inside = True
        self._look(on=False)
        box = _noting(recording, self._open, recording, function, code, args, kwargs)
        return partial(_noting, recording, self._close, box)

    def _leave_box(self, close: Callable[[Any], None] | None, result: Any) -> None:
        if close is not None:
            close(result)
            self._is_inside = False
            self._look(on=self._recording is not None)

    def _open(
        self, recording: Recording, function: Callable[..., Any], code: Any, args: Any, kwargs: Any
    ) -> _OpenBox | None:
        if not recording.is_open:
            return None
        reach = state = None
        if id(function) not in self._checked:
            self._checked.add(id(function))
            reach = [code, copy_tree((args, kwargs), lambda _: None, same)]
            state = script_state(reach, self._watched, in_sandbox=True)
        return _OpenBox(recording, function, recording.operands(args, kwargs), self._versions(), reach, state)

    def _close(self, box: _OpenBox | None, result: Any) -> None:
        if box is None or box.recording is not self._recording or not any(tensors_in(result)):
            return
        has_trace = box.weight_versions != self._versions()
        if box.reach is not None:
            state = script_state(box.reach, self._watched, in_sandbox=True)
            has_trace |= state is None or state != box.state_before
        if has_trace:
            box.recording.obstacle = "calling the model again could change the script's own state"
        training = [(module, module.training) for module in self._modules]
        box.recording.add_call(BlackBox(box.function, bool(self._sharded), training), box.operands, result)

    def _versions(self) -> list[int]:
        return versions(list(self._watched.parameters.values()))


def _has_closure(args: Any, kwargs: Any) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))


def _operands_of(recording: Recording, func: Any, args: Any, kwargs: Any) -> Operands | None:
    """None for a call that is no part of the way from the weights to the loss."""
    name = getattr(func, "__name__", "")
    if name == "backward":
        recording.add_roots(args[0])
        recording.reversals.listen_behind(args[0])
        return None
    if not (recording.is_open and recording.follows((args, kwargs))):
        return None
    is_collective = (getattr(func, "__module__", "") or "").startswith("torch.distributed")
    is_gradient = getattr(func, "__self__", None) is torch.Tensor.grad
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_update = is_in_place and any(recording.is_source(tensor) for _, tensor in tensors_in(args[:1]))
    if is_collective or is_gradient or is_update:
        return None
    return recording.operands(args, kwargs)


def _noting(recording: Recording, note: Callable[..., Any], *arguments: Any) -> Any:
    """The script's call goes through whatever becomes of the recording."""
    if recording.obstacle is None:
        try:
            return note(*arguments)
        except Exception as error:  # a tensor subclass may refuse anything
            recording.obstacle = f"the step could not be recorded: {quoted(error)}"
    return None


def _holds_shards(module: nn.Module, watched: Watched) -> bool:
    # An engine may leave a stand-in in the module, while this rank's part of the weight is what is watched.
    has_stand_ins = any(id(weight) not in watched.key_of for weight in module.parameters())
    has_shards = any(is_sharded(weight) or fsdp.is_flattened(weight) for weight in module.parameters())
    return has_shards or (bool(watched.engines) and has_stand_ins)
