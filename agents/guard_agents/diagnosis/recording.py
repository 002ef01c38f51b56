"""How a step's loss follows from the weights, kept so that it can be computed again from other ones."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from guard_agents.diagnosis.fidelity import Witness
from guard_agents.diagnosis.reversal import Reversals
from guard_agents.tensors.rng import RngState
from guard_agents.tensors.trees import copy_tree, tensors_in

_MOST_CALLS = 200_000
"""A step with more holds a long evaluation, and the rest of it is not recorded."""
_MOST_COPIED_BYTES = 2**28
_LARGEST_COPY = 2**22
"""Elements. A larger constant is a table or a dataset, which no step writes to."""


class Slot(int):
    """Stands for a tensor that depends on the model."""


class Operands(NamedTuple):
    """The arguments of a call, as they were before it."""

    arguments: Any
    """Positional and named, with slots for the model's tensors and copies of all others."""
    reads: list[Slot]
    rng: RngState | None = None
    """Only an exact recording has it."""


class _Call(NamedTuple):
    function: Callable[..., Any]
    operands: Operands
    writes: list[Slot]
    grad_mode: bool
    autocast: torch.dtype | None
    stops_gradient: bool = False


@dataclass(frozen=True)
class BlackBox:
    """A call whose inside is not recorded. It is made again as a whole, on the live weights."""

    function: Callable[..., Any]
    is_sharded: bool
    """It may hold collectives, and gives no gradient without touching the run's own."""
    training: list[tuple[torch.nn.Module, bool]]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for module, is_training in self.training:
            module.training = is_training
        return self.function(*args, **kwargs)


class Recording:
    """The calls of one step that depend on the model. A `Recorder` fills it in.

    Their other operands, the batch above all, become constants, and so does whatever the script decided in
    Python.
    """

    def __init__(
        self, sources: Mapping[str, torch.Tensor], device: torch.device, *, is_exact: bool = False
    ) -> None:
        """With `is_exact` each call draws the same random numbers again, whatever was drawn in between."""
        self._device = device
        self._rng = RngState.capture(device) if is_exact else None
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], Slot]] = {}
        self._name = object()
        """Under which the nodes of the script's graph hold the slots of their outputs."""
        self._count = 0
        self._copied_bytes = 0
        self.held_bytes = 0
        """Of the constants that it keeps alive, be they copies or not."""
        self._sources = {self._new_slot(tensor): key for key, tensor in sources.items()}
        self._calls: list[_Call] = []
        self._roots: list[Slot] = []
        self._values: list[torch.Tensor] = []
        self._cut_off: set[Slot] = set()
        """Constants that came from the weights in a way that was not seen."""
        self.reversals = Reversals()
        self.obstacle: str | None = None
        """Why the loss cannot be computed again."""
        self.witness: Witness | None = None
        """An exact recording has it once its step has come to the update."""

    @property
    def is_open(self) -> bool:
        has_room = len(self._calls) <= _MOST_CALLS and self._copied_bytes <= _MOST_COPIED_BYTES
        return has_room and self.obstacle is None

    @property
    def loss(self) -> float:
        """The sum of all that `backward` was called on."""
        return sum(map(float, self._values))

    @property
    def black_boxes(self) -> list[BlackBox]:
        return [call.function for call in self._calls if isinstance(call.function, BlackBox)]

    @property
    def is_partial(self) -> bool:
        """Whether a part of the loss is held constant, such as features gathered from other ranks."""
        return any(not self._cut_off.isdisjoint(call.writes) for call in self._calls)

    @property
    def may_stop_gradient(self) -> bool:
        """Whether the loss depends on the model in a way that its gradient may leave out."""
        return any(call.stops_gradient for call in self._calls)

    def is_source(self, tensor: torch.Tensor) -> bool:
        return self._slot_of(tensor) in self._sources

    def follows(self, value: Any) -> bool:
        """Whether any tensor in it depends on the model."""
        return any(self._slot_of(tensor) is not None for _, tensor in tensors_in(value))

    def operands(self, args: Any, kwargs: Any) -> Operands:
        arguments = copy_tree((args, kwargs), self._as_operand, _own_generator)
        slots = (self._slot_of(tensor) for _, tensor in tensors_in((args, kwargs)))
        if self._rng is not None:
            self._rng = RngState.capture(self._device).sharing(self._rng, thoroughly=True)
        return Operands(arguments, [slot for slot in slots if slot is not None], self._rng)

    def add_call(self, function: Callable[..., Any], operands: Operands, result: Any) -> None:
        outputs = [tensor for _, tensor in tensors_in(result)]
        # What the script does to the weights themselves is in the weights already.
        if not outputs or any(map(self.is_source, outputs)):
            return
        autocast = None
        if torch.is_autocast_enabled(self._device.type):
            autocast = torch.get_autocast_dtype(self._device.type)
        writes = [self._new_slot(tensor) for tensor in outputs]
        stops_gradient = isinstance(function, BlackBox) or not all(each.requires_grad for each in outputs)
        self._calls.append(
            _Call(function, operands, writes, torch.is_grad_enabled(), autocast, stops_gradient)
        )

    def add_roots(self, roots: Any) -> None:
        """`backward` is called on these."""
        if not self.is_open:
            self.obstacle = self.obstacle or "the step is too large to record"
        for _, root in tensors_in(roots):
            if root.numel() == 1 and (slot := self._slot_of(root)) is not None:
                self._roots.append(slot)
                self._values.append(root.detach().clone())

    def finish(self, returned: Any = None) -> None:
        """Keeps only what leads to the loss. A step that never calls `backward` may have `returned` it."""
        # A black box that gave the loss with no `backward` outside it has made the backward pass itself.
        if not self._roots and not self.black_boxes:
            self.add_roots(returned)
        if not self._roots:
            self.obstacle = self.obstacle or "the guard did not see how the loss is computed from the weights"
        needed, calls = set(self._roots), []
        for call in reversed(self._calls):
            if not needed.isdisjoint(call.writes):
                needed.update(call.operands.reads)
                calls.append(call)
        self._calls = calls[::-1]
        self._known = {}

    def replay(
        self,
        source: Callable[[str], torch.Tensor],
        call_box: Callable[[BlackBox, Any, Any], Any],
        stopped: dict[Slot, torch.Tensor] | None = None,
    ) -> Iterator[torch.Tensor]:
        """Yields each loss in turn, with `source(key)` for each of the model's tensors.

        The tensors that no gradient passes through are kept in `stopped`, or taken from it if they are there.
        """
        values: dict[int, torch.Tensor] = {}

        def operand(value: Any) -> Any:
            if not isinstance(value, Slot):
                return _own_generator(value)
            return source(self._sources[value]) if value in self._sources else values[value]

        last_read = {slot: place for place, call in enumerate(self._calls) for slot in call.operands.reads}
        for place, call in enumerate(self._calls):
            args, kwargs = copy_tree(call.operands.arguments, _copy_of, operand)
            if call.operands.rng is not None:
                call.operands.rng.restore(self._device)
            cast = torch.autocast(self._device.type, call.autocast, enabled=call.autocast is not None)
            with torch.set_grad_enabled(call.grad_mode), cast:
                if isinstance(call.function, BlackBox):
                    result = call_box(call.function, args, kwargs)
                else:
                    result = call.function(*args, **kwargs)
            outputs = [tensor for _, tensor in tensors_in(args[0] if result is None else result)]
            for slot, tensor in zip(call.writes, outputs, strict=True):
                values[slot] = tensor
                if stopped is not None and not tensor.requires_grad:
                    values[slot] = stopped.setdefault(slot, tensor).clone()
            yield from (values[slot] for slot in call.writes if slot in self._roots)
            for slot in (*call.operands.reads, *call.writes):
                if last_read.get(slot, place) <= place:
                    values.pop(slot, None)

    def _as_operand(self, tensor: torch.Tensor) -> Any:
        if (slot := self._slot_of(tensor)) is not None:
            return slot
        constant = tensor.detach()
        self.held_bytes += _span_of(tensor) * tensor.element_size()
        if _span_of(tensor) <= _LARGEST_COPY:
            self._copied_bytes += _span_of(tensor) * tensor.element_size()
            constant = _copy_of(constant)
        elif isinstance(tensor, torch.nn.Parameter):  # if it is a gathered one, its memory will be freed
            self.obstacle = "the loss reads a large parameter that is not watched"
        if not tensor.requires_grad:
            return constant
        # The step may differentiate by it, as a gradient penalty does, so all its uses share one copy.
        slot = self._new_slot(tensor)
        if tensor.grad_fn is not None:
            self._cut_off.add(slot)
        self._calls.append(_Call(_as_leaf, Operands(((constant,), {}), []), [slot], True, None))
        return slot

    def _slot_of(self, tensor: torch.Tensor) -> Slot | None:
        held, slot = self._known.get(id(tensor), (lambda: None, None))
        return slot if held() is tensor else self._slot_behind_alias(tensor)

    def _slot_behind_alias(self, tensor: torch.Tensor) -> Slot | None:
        """No mode sees `as_subclass`, through which fastai's tensors and others' are made. The graph does."""
        node = _node_of(tensor)
        while node is not None and node.name() == "AliasBackward0":
            node, place = node.next_functions[0]
            if node is not None and (slot := node.metadata.get((self._name, place))) is not None:
                return Slot(slot)
        return None

    def _new_slot(self, tensor: torch.Tensor) -> Slot:
        self._count += 1
        self._known[id(tensor)] = weakref.ref(tensor), Slot(self._count)
        if (node := _node_of(tensor)) is not None:
            node.metadata[self._name, tensor.output_nr] = self._count
        return Slot(self._count)


def _node_of(tensor: torch.Tensor) -> Any:
    """Under `no_grad` a script may use stale views, whose `grad_fn` raises."""
    return tensor.grad_fn if torch.is_grad_enabled() else None


def _own_generator(value: Any) -> Any:
    """A replay must not draw from the script's."""
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    return value


def _as_leaf(constant: torch.Tensor) -> torch.Tensor:
    return constant.requires_grad_().clone()


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) is torch.Tensor and is_dense and tensor.numel() > 0


def _span_of(tensor: torch.Tensor) -> int:
    """The elements of memory from its first to its last."""
    if not _is_plain(tensor):
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides if it can, since compiled code is compiled anew for others."""
    if not _is_plain(tensor) or _span_of(tensor) > max(_LARGEST_COPY, 2 * tensor.numel()):
        return tensor.clone()
    memory = tensor.as_strided((_span_of(tensor),), (1,)).clone()
    return memory.as_strided(tensor.shape, tensor.stride()).detach()
