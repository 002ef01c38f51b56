"""Holds still the targets that a model makes inside a black box, as its gradient does."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from guard_agents.tensors.trees import tensors_in
from guard_agents.torch_internals.tensors import is_view

_DETACHING = (torch.Tensor.detach, torch.detach)


class StoppedGradients(TorchFunctionMode):
    """Keeps the activations that no gradient would pass through, and puts them in again on the next run.

    These are the results of `detach`, and what leaves a `no_grad` block. An activation is whatever follows
    from the call's arguments, so a wrapper's own work on the weights is left alone.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kept: list[torch.Tensor] = []
        self._place = 0
        self._is_stopped: Any = WeakIdKeyDictionary()
        """For each activation, whether it was made in a `no_grad` block and is yet to be used outside."""
        self._blocks: list[bool] = []
        """For each open `no_grad` block, whether it really stops the gradient."""

    def start_again(self) -> None:
        """Call this before each run. Every run makes the same calls in the same order."""
        self._place = 0

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        for _, tensor in tensors_in((args, kwargs)):
            self._is_stopped[tensor] = False
        with self._following_blocks(), self:
            result = function(*args, **kwargs)
        self._hold_stopped(result)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(tensor in self._is_stopped for _, tensor in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        is_in_block = any(self._blocks)
        if not is_in_block:
            self._hold_stopped((args, kwargs))
        result = func(*args, **kwargs)
        is_detached = func in _DETACHING or getattr(func, "__self__", None) is torch.Tensor.data
        if is_detached and not is_in_block and result is not None:
            result = result.clone()
            self._hold(result)
        for _, tensor in tensors_in(result):
            self._is_stopped.setdefault(tensor, is_in_block)
        return result

    def _hold_stopped(self, value: Any) -> None:
        for _, tensor in tensors_in(value):
            if self._is_stopped.get(tensor):
                self._is_stopped[tensor] = False
                self._hold(tensor)

    def _hold(self, tensor: torch.Tensor) -> None:
        if self._place == len(self._kept):
            self._kept.append(tensor.clone())
        kept = self._kept[self._place]
        self._place += 1
        # A view shares its memory with what the gradient does pass through.
        if kept.shape == tensor.shape and not is_view(tensor):
            tensor.copy_(kept)

    @contextmanager
    def _following_blocks(self) -> Iterator[None]:
        """The whole call runs without gradients, so the grad mode does not show the model's own blocks."""
        block: Any = torch.no_grad
        enter, leave = block.__enter__, block.__exit__
        thread = threading.get_ident()

        def entering(manager: Any) -> None:
            if threading.get_ident() == thread:
                # Activation checkpointing computes its block again in the backward pass.
                self._blocks.append(sys._getframe(1).f_globals["__name__"] != "torch.utils.checkpoint")
            enter(manager)

        def leaving(manager: Any, *error: Any) -> None:
            leave(manager, *error)
            if threading.get_ident() == thread:
                self._blocks.pop()

        block.__enter__ = entering
        block.__exit__ = leaving
        try:
            yield
        finally:
            block.__enter__ = enter
            block.__exit__ = leave
