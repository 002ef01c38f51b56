"""Follows non-finite values through one replay of the step, operation by operation.

Many bad values are harmless: masks hold -inf, and NaN marks missing targets. So each one is tagged with its
origin, the tags travel with the values, and only a tag that reaches the loss or a gradient counts.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from guard.records import Phase
from guard.system.device_errors import device_error
from guard_agents.diagnosis.origin import OUTSIDE_PYTORCH, Origin, bad_rows, explain, operation_name
from guard_agents.diagnosis.sites import Site, Sites
from guard_agents.model.watched import Watched
from guard_agents.tensors.infinities import is_meant, worst_value
from guard_agents.tensors.norms import can_be_non_finite, is_finite, plain_values
from guard_agents.tensors.trees import tensors_in
from guard_agents.torch_internals import dispatch
from guard_agents.torch_internals.dispatch import GRADIENT_SINK, TorchDispatchMode

_FILLED_ELSEWHERE = ("empty", "new_empty", "resize", "set", "lift_fresh")
"""Their memory gets its values from numpy, a custom kernel or a collective."""
_PAST_THE_LOSS = (Phase.BACKWARD, Phase.OPTIMIZER)
_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
_WIDE_TYPES = (torch.float32, torch.float64, torch.bfloat16)
"""Their sums seldom overflow."""


class Call(NamedTuple):
    """One operation, with its place in the user's terms."""

    kernel: str
    operation: str
    phase: Phase
    key: str | None
    source: str | None
    is_by_hand: bool = False
    """It is part of a derivative that the user wrote."""
    of_the_data: bool = False

    def as_origin(self, value: str) -> Origin:
        return Origin(
            phase=self.phase,
            key=self.key,
            operation=self.operation,
            source=self.source,
            value=value,
            of_the_data=self.of_the_data,
        )


class Probe(TorchDispatchMode):
    """Sees every operation of one run of the step, and then names the one that spoilt it."""

    supports_higher_order_operators = True

    def __init__(self, watched: Watched, batch: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watched = watched
        self._sites = Sites(watched)
        self._outermost: FrameType | None = None
        self._model_was_called = False
        self._tags: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
        self._bad_views: WeakKeyDictionary[Any, tuple[Any, ...]] = WeakKeyDictionary()
        """Of each tagged storage, the part that was last seen to be bad."""
        self._allocations: WeakKeyDictionary[Any, Call] = WeakKeyDictionary()
        self._forward_sites: dict[int, Site] = {}
        """By the sequence number of the autograd node that the forward operation left."""
        self._fed_to_the_model: set[Origin] = set()
        self._read_as_number: Origin | None = None
        self._sent: Origin | None = None
        """To another stage of a pipeline, where it reaches the loss unseen."""
        self._in_gradient: Origin | None = None
        self._in_root: Origin | None = None
        """Of a NaN loss that a backward pass began with. Its derivatives have nothing to add."""
        self._latest: Origin | None = None
        self.dtypes: set[torch.dtype] = set()
        self._unless_blind(self._tag_what_is_there, batch)

    def run(self, step: Callable[[], Any]) -> Any:
        self._outermost = sys._getframe()
        try:
            with self.armed():
                return step()
        finally:
            self._outermost = None

    @contextmanager
    def armed(self) -> Iterator[None]:
        """For a replay, in which compiled code runs eagerly so that its operations can be seen."""
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def culprit(self, loss: Any, *, or_latest: bool) -> Origin | None:
        """The origin of what spoilt the loss or a gradient. `or_latest`: the fault showed elsewhere."""
        origin = self._origin_of(loss) or self._sent or self._in_gradient or self._in_root
        origin = origin or (self._latest if or_latest else None)
        if origin is None or origin.operation is None or origin.phase in _PAST_THE_LOSS or origin.key:
            return origin
        # A term of the loss may be computed first, such as the logarithm of a target.
        went_around = self._model_was_called and origin not in self._fed_to_the_model
        return origin.replace(phase=Phase.LOSS) if went_around else origin

    def written_by_hand(self, key: str) -> Origin | None:
        """The user's own operation that spoilt this parameter or its gradient, after the backward pass."""
        parameter = self._watched.parameters.get(key)
        origin = self._origin_of(parameter) or self._origin_of(getattr(parameter, "grad", None))
        if origin is None or origin.phase is not Phase.LOSS:
            return None
        return origin.replace(phase=Phase.OPTIMIZER, key=key)

    def _origin_of(self, value: Any) -> Origin | None:
        if isinstance(value, torch.Tensor):
            return None if is_finite(value) else self._tag_of(value)
        return None if value is None or math.isfinite(value) else self._read_as_number

    def _tag_what_is_there(self, batch: Any) -> None:
        for key, tensor in (*self._watched.parameters.items(), *self._watched.buffers().items()):
            if value := _bad_value_in(tensor):
                meant = is_meant(value, given=True)
                self._tag(tensor, Origin(phase=Phase.STATE, key=key, value=value, meant=meant))
        for path, tensor in _tensors_of_batch(batch, "batch"):
            if value := _bad_value_in(tensor):
                meant = is_meant(value, given=False)
                detail = f"`{path}` holds {value} {bad_rows(tensor)}".strip()
                origin = Origin(phase=Phase.INPUT, value=value, detail=detail, cause="bad_input", meant=meant)
                self._tag(tensor, origin.replace(input_path=path))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # it comes back as operations on plain tensors
        if self._in_root is not None and dispatch.running_node() and not torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        inspect_outputs = self._unless_blind(self._inspect_inputs, func, args, kwargs)
        outputs = func(*args, **(kwargs or {}))
        if inspect_outputs is not None:
            self._unless_blind(inspect_outputs, outputs)
        return outputs

    def _unless_blind(self, inspect: Callable[..., Any], *arguments: Any) -> Any:
        """An operation whose tensors the probe cannot read still has to run as it would without the probe."""
        try:
            return inspect(*arguments)
        except Exception as error:
            if device_error(error):
                raise
            return None

    def _inspect_inputs(self, func: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        inputs = [tensor for _, tensor in tensors_in((args, kwargs)) if can_be_non_finite(tensor)]
        kernel = dispatch.kernel_name(func)
        call = self._place(operation_name(kernel or func.name()), inputs)
        if call.kernel.startswith(_FILLED_ELSEWHERE):
            return partial(self._note_allocation, call)
        is_overwritten, in_place = call.kernel in ("copy", "fill", "zero"), dispatch.writes_in_place(func)
        is_bad = self._is_still_bad if kernel is not None and func.is_view else _bad_value_in
        tagged = [tag for each in inputs[is_overwritten:] if (tag := self._tag_of(each)) and is_bad(each)]
        if in_place or (kernel is not None and func.namespace == "c10d"):
            self._bad_views.clear()
        if tagged:
            self._note_arrival(tagged, call)
            if call.kernel == "ones_like" and _is_nan_root(inputs[0]) and not tagged[0].meant:
                self._in_root = self._in_root or tagged[0]
        if kernel is not None and func.namespace == "_c10d_functional":
            return partial(self._pass_on, tagged)
        if kernel is not None and (func.namespace == "c10d" or func.is_view):
            return None
        # An operation in place destroys the operand that would explain its result.
        operands = list(args[is_overwritten:])
        if in_place and inputs and not is_overwritten and args[0] is inputs[0]:
            operands[0] = args[0].clone()

        def inspect_outputs(outputs: Any) -> None:
            # One operation may have thousands of operands and outputs, so each kind is explained once.
            explained: dict[tuple[str, torch.dtype], Origin] = {}
            is_update = call.phase is Phase.OPTIMIZER and all(
                tag.phase is call.phase and not tag.key for tag in tagged
            )
            # The `_foreach` and fused operations return nothing, and write to their first argument.
            for _, output in tensors_in(args[:1] if outputs is None and in_place else outputs):
                if not can_be_non_finite(output):
                    continue
                self.dtypes.add(output.dtype)
                if (value := _bad_value_in(output)) is None:
                    continue
                if is_update:
                    origin = tagged[0] if tagged else call.as_origin(value)
                    self._tag(output, origin.replace(key=self._watched.key_of.get(id(output))))
                    continue
                if (value, output.dtype) not in explained:
                    explained[value, output.dtype] = self._origin(call, operands, tagged, output, value)
                self._tag(output, explained[value, output.dtype])

        return inspect_outputs

    def _is_still_bad(self, tensor: torch.Tensor) -> bool:
        """For a view, which reads nothing: a tensor that is cut into many is read once, and not for each."""
        if not _is_plain(tensor):
            return not is_finite(tensor)
        storage, part = _storage(tensor), (tensor.storage_offset(), tensor.shape, tensor.stride())
        if self._bad_views.get(storage) != part:
            if _bad_value_in(tensor) is None:
                return False
            self._bad_views[storage] = part
        return True

    def _pass_on(self, tags: list[Origin], outputs: Any) -> None:
        """Through a collective, whose output cannot be read before it has been waited for."""
        for _, output in tensors_in(outputs) if tags else ():
            self._tag(output, _most_to_blame(tags))

    def _note_allocation(self, call: Call, output: Any) -> None:
        if isinstance(output, torch.Tensor) and can_be_non_finite(output):
            self._allocations[_storage(output)] = call
            self._tags.pop(_storage(output), None)

    def _place(self, kernel: str, inputs: list[torch.Tensor]) -> Call:
        site = self._sites.of_stack(sys._getframe(), self._outermost)
        node = None if site.key else dispatch.running_node()
        forward = site if node is None else self._forward_sites.get(node.number, site)
        # A derivative leaves nodes too, if it is to be derived again, as for a gradient penalty.
        self._forward_sites.setdefault(dispatch.newest_node_number(), forward)
        if node is not None:
            source = site.source or forward.source  # a hand-written derivative has a line of its own
            operation = node.name if node.name == GRADIENT_SINK else operation_name(node.name)
            return Call(kernel, operation, Phase.BACKWARD, forward.key, source, site.source is not None)
        self._model_was_called |= site.key is not None
        follows_weights = any(each.requires_grad for each in inputs)
        ahead_of_it = Phase.FORWARD if follows_weights else Phase.INPUT
        phase = site.phase or (Phase.LOSS if self._model_was_called else ahead_of_it)
        of_the_data = not (site.phase or site.key or follows_weights)
        return Call(kernel, kernel, phase, site.key, site.source, of_the_data=of_the_data)

    def _note_arrival(self, tags: list[Origin], call: Call) -> None:
        tag = _most_to_blame(tags)
        self._latest = self._latest if tag.meant else tag
        if call.phase is Phase.FORWARD and call.key:
            self._fed_to_the_model.update(tags)
        if call.kernel == "local_scalar_dense":
            self._read_as_number = tag
        if call.kernel == "send" and self._sent is None and not tag.meant:
            self._sent = tag
        if call.operation == GRADIENT_SINK and self._in_gradient is None:
            self._in_gradient = tag

    def _origin(
        self, call: Call, operands: Any, tagged: list[Origin], output: torch.Tensor, value: str
    ) -> Origin:
        origin, backward = call.as_origin(value), call.phase is Phase.BACKWARD
        # A bad value of the forward pass that the loss never saw does its harm only in the backward pass.
        if passed_on := [tag for tag in tagged if not backward or tag.phase is Phase.BACKWARD]:
            inherited = _most_to_blame(passed_on)
            if not inherited.meant or value != "NaN":
                return inherited
            if inherited.cause == "bad_input" and "softmax" not in call.kernel:
                return inherited.replace(meant=False)
        elif tagged:
            return _woken(origin, _most_to_blame(tagged))
        elif unseen := [each for _, each in tensors_in(operands) if not is_finite(each)]:
            return self._in_root or self._from_elsewhere(unseen[0], call)
        elif any(isinstance(each, float) and not math.isfinite(each) for each in operands):
            meant = is_meant(value, given=True) and not backward
            return origin.replace(meant=meant, cause="mask_in_arithmetic" if meant else None)
        cause, detail = explain(call.operation, call.kernel, operands, output, backward, call.is_by_hand)
        if passed_on and cause not in ("fully_masked_row", "no_labels"):
            return origin.replace(cause="mask_in_arithmetic", detail=f"an operand is {passed_on[0].value}")
        return origin.replace(cause=cause, detail=detail)

    def _from_elsewhere(self, tensor: torch.Tensor, reader: Call) -> Origin:
        value, maker = worst_value(tensor), self._allocations.get(_storage(tensor))
        call = maker or reader
        origin = call.as_origin(value).replace(foreign=True)
        if call.phase is Phase.BACKWARD:
            return origin
        if maker is None:
            detail = f"an operand held {value} already, and is not part of the batch or of a watched object"
            return origin.replace(meant=is_meant(value, given=True), detail=detail, cause="unwatched_state")
        return origin.replace(meant=is_meant(value, given=True), operation=OUTSIDE_PYTORCH)

    def _tag(self, tensor: torch.Tensor, origin: Origin) -> None:
        self._tags[_storage(tensor)] = origin
        self._latest = self._latest if origin.meant or origin.phase is Phase.INPUT else origin

    def _tag_of(self, tensor: torch.Tensor) -> Origin | None:
        return self._tags.get(_storage(tensor)) if self._tags else None


class LiveProbe(Probe):
    """Sees the operations of a real step, and leaves the way that the step runs as it is."""

    def __init__(self, watched: Watched) -> None:
        super().__init__(watched, None)
        self._is_on_gpu = watched.device.type == "cuda"

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise code that is first compiled under the probe would run eagerly."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_on_gpu and torch.cuda.is_current_stream_capturing():  # a read would end the capture
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)


def _woken(origin: Origin, dormant: Origin) -> Origin:
    """A derivative has met a bad value that the forward pass had got rid of."""
    whence = dormant.detail if dormant.operation is None else ""
    if dormant.operation and dormant.operation != origin.operation:
        whence = f"it comes from `{dormant.operation}` ({dormant.source})"
    detail = "; ".join(filter(None, [f"the forward pass left {dormant.value} there", whence]))
    if dormant.cause == "bad_input" and not dormant.meant:
        return origin.replace(cause="hidden_bad_input", detail=detail)
    overflowed = dormant.cause in ("exp_overflow", "half_overflow")
    return origin.replace(cause=dormant.cause if overflowed else "masked_branch", detail=detail)


def _is_nan_root(tensor: torch.Tensor) -> bool:
    """Given the operand of `ones_like`, which is how autograd makes a loss's own gradient."""
    return tensor.requires_grad and tensor.numel() == 1 and _bad_value_in(tensor) == "NaN"


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in _PLAIN_CLASSES and tensor.layout is torch.strided and not tensor.is_nested


def _bad_value_in(tensor: torch.Tensor) -> str | None:
    """None if it is finite. A sum and a maximum settle most tensors, and are quicker than both extremes."""
    if _is_plain(tensor) and tensor.dtype in _WIDE_TYPES and not tensor.is_meta:
        values = tensor.detach()
        if math.isfinite(values.sum().item()):
            return None
        if math.isnan(values.amax().item()):
            return "NaN"
    return None if is_finite(tensor) else worst_value(tensor)


def _storage(tensor: torch.Tensor) -> Any:
    return (tensor if _is_plain(tensor) else plain_values(tensor)).untyped_storage()


def _most_to_blame(tags: list[Origin]) -> Origin:
    return min(tags, key=lambda tag: (tag.meant, tag.foreign))


def _tensors_of_batch(batch: Any, path: str, depth: int = 3) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield its tensors, also those in the attributes of a library's batch object, such as a graph."""
    if isinstance(batch, list | tuple):
        for place, item in enumerate(batch):
            if not isinstance(item, int | float | str):
                yield from _tensors_of_batch(item, f"{path}[{place}]", depth)
    elif found := list(tensors_in(batch, path)):
        yield from found
    elif depth and not isinstance(batch, torch.nn.Module | type):
        for name, value in getattr(batch, "__dict__", {}).items():
            yield from _tensors_of_batch(value, path if name.startswith("_") else f"{path}.{name}", depth - 1)
