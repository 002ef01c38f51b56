"""The rule for a sequence layer that takes the batch for the sequence, for want of `batch_first`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from guard.records import Kind
from guard_agents.audits.computation.graph import Graph, Mistake, forms_of
from guard_agents.audits.finding import calling_line
from guard_agents.model.watched import Watched
from guard_agents.torch_internals.graphs import value_of

_LOSSES = ("NllLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "MseLoss")
_STEPS_TO_AGREE = 2
"""A number of masked tokens may equal a sequence's length by chance, but hardly twice."""


class BatchAxes:
    """Finds a layer whose sequence is as long as the loss has rows, and whose batch is not in the loss."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._calls: dict[str, tuple[tuple[int, ...], str | None]] = {}
        self._keys: dict[int, str] = {}
        self._agreements = Counter[str]()

    def layers(self) -> list[nn.Module]:
        """Return the layers that expect the sequence first."""
        modules = self._watched.modules.items()
        kinds = (nn.RNNBase, nn.MultiheadAttention)
        layers = {key: each for key, each in modules if isinstance(each, kinds) and not each.batch_first}
        self._keys = {id(layer): key for key, layer in layers.items()}
        return list(layers.values())

    def note_call(self, args: tuple[Any, ...], *_: Any) -> None:
        """Take the arguments of a layer's call, of which the first is the layer."""
        given: Any = args[1] if len(args) > 1 else None
        is_plain = type(given) is torch.Tensor and not given.is_nested
        if not (is_plain and given.dim() == 3 and given.is_contiguous()):
            return
        value = value_of(given)
        if value and any(form.operation in ("Transpose", "Permute") for form in forms_of(value)):
            return  # the script has put the sequence first
        if len({1, given.shape[0], given.shape[1]}) == 3:
            self._calls[self._keys[id(args[0])]] = tuple(given.shape), calling_line()

    def judge(self, graph: Graph) -> Iterator[Mistake]:
        calls = self._calls
        self._calls = {}
        scored = [given.shape for loss in graph.terms(*_LOSSES) for given in filter(None, loss.inputs)]
        for key, (shape, line) in calls.items():
            fits = [len(each) <= 2 and each[:1] == shape[:1] and shape[1] not in each for each in scored]
            self._agreements[key] += bool(fits) and all(fits)
            if self._agreements[key] == _STEPS_TO_AGREE:
                text = (
                    f"{self._watched.label(key)} gets the shape {shape} and takes {shape[0]} for the length "
                    f"of the sequence, but the loss has {shape[0]} samples. So it "
                    "treats the batch as the sequence"
                )
                yield Mistake(Kind.BATCH_AXIS, text, "Build it with `batch_first=True`", line=line)
