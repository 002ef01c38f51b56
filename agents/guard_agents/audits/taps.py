"""Shows the audits the activations of one step, by standing in for a few functions while it runs.

A hook on a module would be copied and pickled with it, and a torch function mode takes attention layers off
their fast path, which changes their bits.
"""

import functools
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import has_torch_function

from guard_agents.comm.barrier import Barrier, Part
from guard_agents.model.watched import Watched
from guard_agents.tensors.cuda_graphs import is_capturing
from guard_agents.torch_internals.call_points import BACKWARD
from guard_agents.torch_internals.compiler import has_compiled_code, is_compiled_wrapper, is_under_a_transform
from guard_agents.torch_internals.hooks import is_in_backward

Listener = Callable[[tuple[Any, ...], dict[str, Any], Any], object]
"""It gets a call's arguments, keyword arguments and result."""

TAPS = Part("watching of calls", "Silent mistakes and signs of damage inside a step go unnoticed")


class Taps:
    """As a rule only calls that record a gradient are heard, so an evaluation inside the step is not."""

    def __init__(self, watched: Watched, barrier: Barrier) -> None:
        self._barrier = barrier
        self._watched = watched
        self._key_of = {id(module): key for key, module in watched.modules.items()}
        self._installed = ExitStack()
        self._listeners: list[Listener] = []
        # A script may drop its training in mid-step, so nothing that is installed may keep this alive.
        weakref.finalize(self, self._installed.close).atexit = False
        self._may_be_traced = has_compiled_code()

    def on_function(self, owner: Any, name: str, listener: Listener, *, needs_gradient: bool = True) -> None:
        if not self._may_be_traced:  # compiled code checks that the functions it traced are still the same
            self._stand_in(owner, name, _with_gradient(listener) if needs_gradient else _unrecorded(listener))

    def before_backward(self, listener: Listener) -> None:
        """Calls of `backward`, while their graph is whole. The first argument holds the roots."""

        def if_outermost(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
            if kwargs.get("accumulate_grad") and not is_in_backward():
                listener(args, kwargs, result)

        self._stand_in(*BACKWARD, _unrecorded(if_outermost), is_before=True)

    def record_lines(self) -> None:
        """Have each node of the step's graph remember its lines of code, which is slow."""
        if not (self._may_be_traced or torch.is_anomaly_enabled()):
            self._installed.callback(_stop_recording_lines, torch.is_anomaly_check_nan_enabled())
            torch.set_anomaly_enabled(True, False)

    def on_models(self, listener: Listener) -> None:
        """Calls of the watched models as a whole. The first argument is the model."""
        models = [each for each in self._watched.models.values() if self._is_called_eagerly(each)]
        self._on_calls(models, listener)

    def on_layers(self, layers: list[nn.Module], listener: Listener) -> None:
        """Calls of these modules, unless code has been compiled. The first argument is the module."""
        if not self._may_be_traced:
            self._on_calls(layers, listener)

    def _on_calls(self, modules: list[nn.Module], listener: Listener) -> None:
        wanted = set(map(id, modules))

        def if_wanted(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
            if id(args[0]) in wanted:
                listener(args, kwargs, result)

        for kind in set(map(type, modules)):
            self._stand_in(kind, "__call__", _with_gradient(if_wanted))

    def running_module(self) -> str | None:
        """The key of the innermost watched module that the call came from."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        methods = (frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",))
        keys = (self._key_of.get(id(frame.f_locals.get("self"))) for frame in methods)
        return next(filter(None, keys), None)

    def remove(self) -> None:
        self._listeners = []
        self._installed.close()

    def _is_called_eagerly(self, model: nn.Module) -> bool:
        inner = model.module if isinstance(model, DistributedDataParallel) else model
        return not self._may_be_traced or is_compiled_wrapper(inner)

    def _stand_in(self, owner: Any, name: str, listener: Listener, *, is_before: bool = False) -> None:
        original = getattr(owner, name)
        if getattr(original, "taps", self._installed) is not self._installed:
            return  # it is another run's, which may be removed before ours
        weak_tell = weakref.WeakMethod(self._tell)
        is_a_function = name != "__call__" and not is_before
        place = len(self._listeners)
        self._listeners.append(listener)

        def tell(*call: Any) -> None:
            method = weak_tell()
            if method is not None:
                method(place, *call)

        @functools.wraps(original)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            if is_before and not torch.compiler.is_compiling():
                tell(args, kwargs, None)
            if is_a_function and has_torch_function((*args, *kwargs.values())):
                result = _as_itself(owner, name, original, args, kwargs)
            else:
                result = original(*args, **kwargs)
            if not (is_before or torch.compiler.is_compiling()):
                tell(args, kwargs, result)
            return result

        # Compiled code may itself call a module of the wrapper's class, and `backward` in its first run.
        if self._may_be_traced or is_before:
            tapped, tell = torch.compiler.disable(tapped, recursive=False), torch.compiler.disable(tell)
        vars(tapped).update(
            taps=self._installed, __prepare_scriptable__=lambda: original
        )  # TorchScript cannot take ours
        if name in vars(owner):
            self._installed.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._installed.callback(delattr, owner, name)
        setattr(owner, name, tapped)

    def _tell(self, place: int, *call: Any) -> None:
        if not (self._listeners and may_add_operations(self._barrier)):
            return
        with torch.autocast(self._watched.device.type, enabled=False):
            self._listeners[place](*call)


def _as_itself(
    owner: Any, name: str, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a function with its stand-in taken off, since a tensor subclass may look it up to recognise it."""
    stand_in = getattr(owner, name)
    setattr(owner, name, original)
    try:
        return original(*args, **kwargs)
    finally:
        setattr(owner, name, stand_in)


def may_add_operations(barrier: Barrier) -> bool:
    """Tell whether a listener may compute now. A transform or a CUDA graph would record that too."""
    return bool(barrier.alone(TAPS, lambda: not (is_under_a_transform() or is_capturing())))


def listen_for_good(owner: Any, name: str, listener: Listener) -> None:
    """Tell a method of all later calls of a function that steps seldom call, for as long as its object lives.

    The stand-in stays, since a script may save or load its weights after the run has ended. The method has to
    ask `may_add_operations` first.
    """
    _lasting_listeners(owner, name).append((os.getpid(), weakref.WeakMethod(listener)))


@functools.cache
def _lasting_listeners(owner: Any, name: str) -> list[tuple[int, weakref.WeakMethod[Listener]]]:
    original = getattr(owner, name)
    listeners: list[tuple[int, weakref.WeakMethod[Listener]]] = []

    @functools.wraps(original)
    def tapped(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        # `state_dict` calls itself for each layer, and then passes a destination.
        if kwargs.get("destination") is None and not torch.compiler.is_compiling():
            tell(args, kwargs, result)
        return result

    def tell_all(*call: Any) -> None:
        for entry in list(listeners):
            pid, reference = entry
            listener = reference()
            if listener is not None and pid == os.getpid():
                listener(*call)
            else:
                with suppress(ValueError):  # another thread was first
                    listeners.remove(entry)

    tell = torch.compiler.disable(tell_all)
    setattr(owner, name, torch.compiler.disable(tapped, recursive=False))
    return listeners


def _unrecorded(listener: Listener) -> Listener:
    return torch.no_grad()(listener)


def _with_gradient(listener: Listener) -> Listener:
    unrecorded = _unrecorded(listener)
    return lambda *call: torch.is_grad_enabled() and unrecorded(*call)


def _stop_recording_lines(checks_nan: bool) -> None:
    if not torch.is_anomaly_check_nan_enabled():  # else the script has turned on anomaly mode meanwhile
        torch.set_anomaly_enabled(False, checks_nan)
