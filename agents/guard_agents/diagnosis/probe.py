"""Follows non-finite values through one replay of the step, operation by operation.

Many bad values are harmless: masks hold -inf, and NaN marks missing targets. So each one is tagged with its
origin, the tags travel with the values, and only a tag that reaches the loss or a gradient counts.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from guard.records import Phase
from guard_agents.diagnosis.origin import Origin, bad_rows, explain, operation_name, spelt, users_line
from guard_agents.state.watched import Watched
from guard_agents.tensors.norms import can_be_non_finite, holds_only_minus_inf, is_finite, plain_values
from guard_agents.tensors.trees import tensors_in

_GRADIENT_SINK = "torch::autograd::AccumulateGrad"
_UNINITIALISED = ("empty", "new_empty", "resize", "set")


class _Site(NamedTuple):
    phase: Phase
    key: str | None
    source: str | None


class Probe(TorchDispatchMode):
    def __init__(self, watched: Watched, batch: Any) -> None:
        super().__init__()
        self._watched = watched
        self._key_of = {id(module): key for key, module in watched.modules.items()}
        self._running: list[nn.Module] = []
        self._model_was_called = False
        self._tags: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        self._sites: dict[int, _Site] = {}
        """By the sequence number of the autograd node that the forward operation left."""
        self._read_as_number: Origin | None = None
        self.in_gradient: Origin | None = None
        self.latest: Origin | None = None
        self.dtypes: set[torch.dtype] = set()
        self._tag_what_is_there(batch)

    def _tag_what_is_there(self, batch: Any) -> None:
        for key, tensor in (*self._watched.parameters.items(), *self._watched.buffers().items()):
            if not is_finite(tensor):
                meant = spelt(tensor) != "NaN"
                self._tag(tensor, Origin(phase=Phase.STATE, key=key, value=spelt(tensor), meant=meant))
        for path, tensor in tensors_in(batch, "batch"):
            if not is_finite(tensor):
                detail = f"`{path}` holds {spelt(tensor)} {bad_rows(tensor)}".strip()
                meant = holds_only_minus_inf(tensor)
                self._tag(tensor, Origin(phase=Phase.INPUT, detail=detail, cause="bad_input", meant=meant))

    @contextmanager
    def active(self) -> Iterator[None]:
        hooks = nn.modules.module
        with ExitStack() as stack:
            stack.callback(hooks.register_module_forward_pre_hook(self._enter_module).remove)
            stack.callback(hooks.register_module_forward_hook(self._leave_module, always_call=True).remove)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            yield

    def origin_of(self, value: Any) -> Origin | None:
        if isinstance(value, torch.Tensor):
            return None if is_finite(value) else self._tag_of(value)
        return None if value is None or math.isfinite(value) else self._read_as_number

    def _enter_module(self, module: nn.Module, _: Any) -> None:
        if id(module) in self._key_of:
            self._running.append(module)
            self._model_was_called = True

    def _leave_module(self, module: nn.Module, *_: Any) -> None:
        if self._running and self._running[-1] is module:
            self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # it comes back as operations on plain tensors
        kernel = operation_name(func._schema.name.partition("::")[2])
        node = None if self._running else torch._C._current_autograd_node()
        if node is None:
            self._note_site()
        inputs = [tensor for _, tensor in tensors_in((args, kwargs)) if can_be_non_finite(tensor)]
        tagged = (
            [tag for each in inputs if (tag := self._tag_of(each)) and not is_finite(each)]
            if self._tags
            else []
        )
        if tagged:
            self._note_arrival(_most_to_blame(tagged), kernel, node)
        outputs = func(*args, **(kwargs or {}))
        if func.namespace == "c10d" or func.is_view or kernel.startswith(_UNINITIALISED):
            return outputs
        for _, output in tensors_in(outputs):
            if can_be_non_finite(output):
                self.dtypes.add(output.dtype)
                if not (math.isfinite(abs(plain_values(output).sum())) or is_finite(output)):
                    self._tag(output, self._origin(kernel, node, args, inputs, tagged, output))
        return outputs

    def _note_site(self) -> None:
        number = torch.autograd._get_sequence_nr() - 1  # type: ignore[attr-defined]
        if number not in self._sites:
            self._sites[number] = self._site()

    def _site(self) -> _Site:
        if not self._running:
            return _Site(Phase.LOSS if self._model_was_called else Phase.INPUT, None, users_line())
        module = self._running[-1]
        is_loss = isinstance(module, nn.modules.loss._Loss) or "loss" in type(module).__name__.lower()
        return _Site(Phase.LOSS if is_loss else Phase.FORWARD, self._key_of[id(module)], users_line())

    def _note_arrival(self, tag: Origin, kernel: str, node: Any) -> None:
        self.latest = self.latest if tag.meant else tag
        if kernel == "local_scalar_dense":
            self._read_as_number = tag
        if node is not None and node.name() == _GRADIENT_SINK and self.in_gradient is None:
            self.in_gradient = tag

    def _origin(
        self,
        kernel: str,
        node: Any,
        args: Any,
        inputs: list[torch.Tensor],
        tagged: list[Origin],
        output: torch.Tensor,
    ) -> Origin:
        value = spelt(output)
        # A bad value of the forward pass that the loss never saw does its harm only here.
        passed_on = [tag for tag in tagged if node is None or tag.phase is Phase.BACKWARD]
        inherited = _most_to_blame(passed_on) if passed_on else None
        if inherited is not None and (not inherited.meant or value != "NaN"):
            return inherited
        if inherited is not None and inherited.phase is Phase.INPUT and "softmax" not in kernel:
            return inherited.replace(meant=False)
        site, operation = self._site(), kernel
        if node is not None:
            operation = operation_name(node.name().rpartition(":")[2])
            site = self._sites.get(node._sequence_nr(), site)._replace(phase=Phase.BACKWARD)
        elif kernel.startswith("nll_loss"):
            site = site._replace(phase=Phase.LOSS)
        origin = Origin(phase=site.phase, key=site.key, operation=operation, source=site.source, value=value)
        if tagged and node is not None:
            return origin.replace(
                cause="masked_branch", detail=f"the forward pass left {tagged[0].value} there"
            )
        unseen = not tagged and any(each is not output and not is_finite(each) for each in inputs)
        if unseen or any(isinstance(arg, float) and not math.isfinite(arg) for arg in args):
            return origin.replace(meant=value != "NaN" and node is None, foreign=unseen)
        cause, detail = explain(operation, kernel, args, output, backward=node is not None)
        return origin.replace(cause=cause or None, detail=detail)

    def _tag(self, tensor: torch.Tensor, origin: Origin) -> None:
        self._tags[plain_values(tensor).untyped_storage()] = origin
        self.latest = self.latest if origin.meant or origin.phase is Phase.INPUT else origin

    def _tag_of(self, tensor: torch.Tensor) -> Origin | None:
        return self._tags.get(plain_values(tensor).untyped_storage())


def _most_to_blame(tags: list[Origin]) -> Origin:
    return min(tags, key=lambda tag: (tag.meant, tag.foreign))
