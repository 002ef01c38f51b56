"""Records how a step's loss follows from the weights, so that it can be computed again from other ones."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from guard_agents.tensors.trees import copy_tree, same, tensors_in

_MOST_CALLS = 200_000
"""A step with more holds a long evaluation, and is not recorded."""
_MOST_COPIED_BYTES = 2**28
_LARGEST_COPY = 2**22
"""Elements. A larger constant is a table or a dataset, which no step writes to."""


class _Slot(int):
    """Stands for a tensor that depends on the model."""


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    """Positional and named, with slots for the model's tensors and copies of all others."""
    reads: list[_Slot]
    writes: list[_Slot]
    grad_mode: bool
    autocast: torch.dtype | None


class Recording(TorchFunctionMode):
    """Sees the calls of torch as the script makes them, so it changes no kernel and no bit.

    Only calls that depend on the model are kept. Their other operands, the batch above all, become constants,
    and so does whatever the script decided in Python.
    """

    def __init__(self, sources: Mapping[str, torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self._device_type = device.type
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], _Slot]] = {}
        self._count = self._copied_bytes = 0
        self._sources = {self._new_slot(tensor): key for key, tensor in sources.items()}
        self._calls: list[_Call] = []
        self._roots: list[_Slot] = []
        self._values: list[torch.Tensor] = []
        self._is_whole = True

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), self:
            yield

    @property
    def loss(self) -> float | None:
        """The sum of all that `backward` was called on. None if that cannot be computed again."""
        return sum(map(float, self._values)) if self._is_whole and self._roots else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = self._unless_broken(self._note_operands, func, args, kwargs)
        result = func(*args, **kwargs)
        if operands is not None:
            is_assignment = getattr(func, "__name__", "") == "__setitem__"
            self._unless_broken(self._note_call, func, *operands, args[0] if is_assignment else result)
        return result

    def _unless_broken(self, note: Callable[..., Any], *arguments: Any) -> Any:
        """The script's call goes through whatever becomes of the recording."""
        if self._is_whole:
            with suppress(Exception):
                noted = note(*arguments)
                if len(self._calls) <= _MOST_CALLS and self._copied_bytes <= _MOST_COPIED_BYTES:
                    return noted
        self._is_whole, self._calls = False, []
        return None

    def _note_operands(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, list[_Slot]] | None:
        reads = [slot for _, each in tensors_in((args, kwargs)) if (slot := self._slot_of(each)) is not None]
        if not reads or (getattr(func, "__module__", "") or "").startswith("torch.distributed"):
            return None
        if getattr(func, "__name__", "") == "backward":
            self._note_roots(args[0])
            return None
        return copy_tree((args, kwargs), self._as_operand, same), reads

    def _note_call(self, func: Any, arguments: Any, reads: list[_Slot], result: Any) -> None:
        outputs = [tensor for _, tensor in tensors_in(result)]
        # What the script does to the weights themselves is in the weights already.
        if outputs and not any(self._slot_of(each) in self._sources for each in outputs):
            is_cast = torch.is_autocast_enabled(self._device_type)
            autocast = torch.get_autocast_dtype(self._device_type) if is_cast else None
            writes = [self._new_slot(each) for each in outputs]
            self._calls.append(_Call(func, arguments, reads, writes, torch.is_grad_enabled(), autocast))

    def replay(self, source: Callable[[str], torch.Tensor]) -> Iterator[torch.Tensor]:
        """Each loss in turn, with `source(key)` for each of the model's tensors."""
        values: dict[int, torch.Tensor] = {}

        def operand(value: Any) -> Any:
            if not isinstance(value, _Slot):
                return value
            return source(self._sources[value]) if value in self._sources else values[value]

        calls = self._needed_calls()
        last_read = {slot: place for place, call in enumerate(calls) for slot in call.reads}
        for place, call in enumerate(calls):
            args, kwargs = copy_tree(call.arguments, torch.clone, operand)
            cast = torch.autocast(self._device_type, call.autocast, enabled=call.autocast is not None)
            with torch.set_grad_enabled(call.grad_mode), cast:
                result = call.function(*args, **kwargs)
            outputs = [tensor for _, tensor in tensors_in(args[0] if result is None else result)]
            values.update(zip(call.writes, outputs, strict=True))
            yield from (values[slot] for slot in call.writes if slot in self._roots)
            for slot in (*call.reads, *call.writes):
                if last_read.get(slot, place) <= place:
                    values.pop(slot, None)

    def _needed_calls(self) -> list[_Call]:
        needed, calls = set(self._roots), []
        for call in reversed(self._calls):
            if not needed.isdisjoint(call.writes):
                needed.update(call.reads)
                calls.append(call)
        return calls[::-1]

    def _note_roots(self, roots: Any) -> None:
        for _, root in tensors_in(roots):
            if root.numel() == 1 and (slot := self._slot_of(root)) is not None:
                self._roots.append(slot)
                self._values.append(root.detach().clone())

    def _as_operand(self, tensor: torch.Tensor) -> Any:
        if (slot := self._slot_of(tensor)) is not None:
            return slot
        if tensor.numel() > _LARGEST_COPY:
            return tensor.detach()
        self._copied_bytes += tensor.numel() * tensor.element_size()
        return tensor.detach().clone()

    def _slot_of(self, tensor: torch.Tensor) -> _Slot | None:
        held, slot = self._known.get(id(tensor), (lambda: None, None))
        return slot if held() is tensor else None

    def _new_slot(self, tensor: torch.Tensor) -> _Slot:
        self._count += 1
        self._known[id(tensor)] = weakref.ref(tensor), _Slot(self._count)
        return _Slot(self._count)
