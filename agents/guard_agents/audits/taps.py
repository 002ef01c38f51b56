"""Shows the audits the activations of one step, by standing in for a few functions while it runs.

A hook on a module would be copied and pickled with it, and a torch function mode takes attention layers off
their fast path, which changes their bits.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from guard_agents.model.watched import Watched
from guard_agents.tensors.cuda_graphs import is_capturing
from guard_agents.torch_internals.compiler import has_compiled_code, is_compiled_wrapper, is_under_a_transform

Listener = Callable[[tuple[Any, ...], dict[str, Any], Any], object]
"""It gets a call's arguments, keyword arguments and result."""


class Taps:
    """Only calls that record a gradient are heard, so an evaluation inside the step is not."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._key_of = {id(module): key for key, module in watched.modules.items()}
        self._installed = ExitStack()
        self._listeners: list[Listener] = []
        # A script may drop its training in mid-step, so nothing that is installed may keep this alive.
        weakref.finalize(self, self._installed.close).atexit = False
        self._may_be_traced = has_compiled_code()

    def on_function(self, owner: Any, name: str, listener: Listener) -> None:
        if not self._may_be_traced:  # compiled code checks that the functions it traced are still the same
            self._stand_in(owner, name, listener)

    def on_models(self, listener: Listener) -> None:
        """Calls of the watched models as a whole. The first argument is the model."""
        models = [each for each in self._watched.models.values() if self._is_called_eagerly(each)]

        def if_watched(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
            if any(args[0] is model for model in models):
                listener(args, kwargs, result)

        for kind in set(map(type, models)):
            self._stand_in(kind, "__call__", if_watched)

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

    def _stand_in(self, owner: Any, name: str, listener: Listener) -> None:
        original = getattr(owner, name)
        if getattr(original, "taps", self._installed) is not self._installed:
            return  # it is another run's, which may be removed before ours
        weak_tell = weakref.WeakMethod(self._tell)
        place = len(self._listeners)
        self._listeners.append(listener)

        def tell(*call: Any) -> None:
            method = weak_tell()
            if method is not None:
                method(place, *call)

        @functools.wraps(original)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not torch.compiler.is_compiling():
                tell(args, kwargs, result)
            return result

        if self._may_be_traced:  # compiled code may itself call a module of the wrapper's class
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
        if not self._listeners or not torch.is_grad_enabled() or is_under_a_transform() or is_capturing():
            return
        with torch.no_grad(), torch.autocast(self._watched.device.type, enabled=False):
            self._listeners[place](*call)
