"""Reads the entropy of attention and the share of dead units, in the forward pass of a step as it runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F

from guard.detectors.damage import DEAD_UNITS, HARD_ATTENTION, Gauge
from guard_agents.audits.attention import is_a_product_of_activations
from guard_agents.audits.taps import Taps
from guard_agents.comm.barrier import Barrier, Part
from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched
from guard_agents.torch_internals.graphs import value_of
from guard_agents.torch_internals.hooks import is_in_backward

GAUGES = Part("sampling of layers", "Dead units and attention collapse go unnoticed")

_ACTIVATIONS = (
    (torch, "relu"),
    (torch, "relu_"),
    (torch.Tensor, "relu"),
    (torch.Tensor, "relu_"),
    (F, "gelu"),
)
"""`F.relu` calls the first two."""
_MOST_CALLS = 4
"""Of one module. A recurrent one makes hundreds."""
_FEWEST_UNITS = 8
_FEWEST_ROWS = 8
_MOST_SAMPLES = 4
_MOST_POSITIONS = 128
_MOST_QUERIES = 32
"""Of those positions, evenly spread. The entropy is a mean over heads and samples too."""
_MASKED = -9e3
"""Masks are made of -inf, of the type's lowest value, or of a round number from -10,000 down."""


class Gauges:
    """Changes no kernel and no bit, and reads nothing in compiled or captured code."""

    def __init__(self, barrier: Barrier, watched: Watched, ranks: Collectives) -> None:
        self._barrier = barrier
        self._watched = watched
        self._ranks = ranks
        self._values: dict[Gauge, torch.Tensor] = {}
        self._calls = Counter[tuple[str, str]]()

    @contextmanager
    def sampling(self, *, with_attention: bool = True) -> Iterator[None]:
        """Put this around one run of the step, and then call `take`."""
        self._values = {}
        self._calls.clear()
        taps = Taps(self._watched, self._barrier)
        listeners: list[tuple[Any, str, Callable[..., None]]] = [
            (owner, name, self._note_units) for owner, name in _ACTIVATIONS
        ]
        if with_attention:
            listeners.append((F, "scaled_dot_product_attention", self._note_fused_attention))
            listeners += [(owner, "softmax", self._note_softmax) for owner in (torch, torch.Tensor)]
        try:
            for owner, name, listener in listeners:
                taps.on_function(owner, name, partial(self._barrier.alone, GAUGES, listener, taps))
            yield
        finally:
            taps.remove()

    def take(self) -> dict[str, float]:
        """Return the mean of the ranks' readings. It is a collective, and waits for the device once."""
        own = self._barrier.alone(GAUGES, self._read) or {}
        self._values = {}
        of_gauge = defaultdict(list)
        for readings in self._ranks.gather(own):
            for name, value in readings.items():
                of_gauge[name].append(value)
        return {name: fmean(values) for name, values in of_gauge.items()}

    def _read(self) -> dict[str, float]:
        if not self._values:
            return {}
        values = torch.stack([value.to(self._watched.device) for value in self._values.values()]).tolist()
        pairs = zip(self._values, values, strict=True)
        return {str(gauge): value for gauge, value in pairs if math.isfinite(value)}

    def _next_gauge(self, sign: str, taps: Taps) -> Gauge | None:
        layer = None if is_in_backward() else taps.running_module()
        if layer is None or self._calls[sign, layer] == _MOST_CALLS:
            return None
        self._calls[sign, layer] += 1
        return Gauge(sign, self._calls[sign, layer], layer)

    def _note_units(self, taps: Taps, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not (_is_plain(output) and output.requires_grad and output.dim() > 1):
            return
        units_at = 1 if output.dim() > 3 else output.dim() - 1
        units = output.shape[units_at]
        if units < _FEWEST_UNITS or output.numel() < _FEWEST_ROWS * units:
            return
        if gauge := self._next_gauge(DEAD_UNITS, taps):
            highest = output.amax([dim for dim in range(output.dim()) if dim != units_at])
            self._values[gauge] = (highest <= 0).float().mean()

    def _note_fused_attention(
        self, taps: Taps, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any
    ) -> None:
        """The kernel keeps its weights to itself, so those of a few samples are made anew."""
        named = dict(
            zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)
        )
        named |= kwargs
        query, key, mask = named["query"], named["key"], named.get("attn_mask")
        if not (_is_plain(query) and _is_plain(key) and query.dim() == key.dim() == 4):
            return
        is_masked_plainly = mask is None or (_is_plain(mask) and mask.dim() > 1)
        if not is_masked_plainly or query.shape[1] % key.shape[1]:
            return
        if (gauge := self._next_gauge(HARD_ATTENTION, taps)) is None:
            return
        heads_per_key = query.shape[1] // key.shape[1]
        rows = _sampled_rows(query.shape[2])
        queries = query[:_MOST_SAMPLES, :, rows].float() * (named.get("scale") or query.shape[-1] ** -0.5)
        keys = key[:_MOST_SAMPLES, :, :_MOST_POSITIONS].float()
        if heads_per_key > 1:
            keys = keys.repeat_interleave(heads_per_key, 1)
        logits = queries @ keys.mT
        if named.get("is_causal"):
            logits += logits.new_full((rows.stop, keys.shape[2]), -math.inf).triu(1)[rows]
        if mask is not None:
            mask = mask[..., rows if mask.shape[-2] > 1 else slice(None), :_MOST_POSITIONS]
            mask = mask[:_MOST_SAMPLES] if mask.dim() == 4 else mask
            logits = logits.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else logits + mask
        self._values[gauge] = _share_of_most_entropy(logits)

    def _note_softmax(self, taps: Taps, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        logits = args[0] if args else kwargs["input"]
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if not _is_plain(logits) or logits.dim() < 3 or dim not in (-1, logits.dim() - 1):
            return
        if is_a_product_of_activations(value_of(logits)) and (
            gauge := self._next_gauge(HARD_ATTENTION, taps)
        ):
            sampled = logits[:_MOST_SAMPLES, ..., _sampled_rows(logits.shape[-2]), :]
            self._values[gauge] = _share_of_most_entropy(sampled.float())


def _sampled_rows(queries: int) -> slice:
    count = min(queries, _MOST_POSITIONS)
    return slice(0, count, math.ceil(count / _MOST_QUERIES))


def _is_plain(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and not value.is_nested
        and value.numel() > 0
    )


def _share_of_most_entropy(logits: torch.Tensor) -> torch.Tensor:
    """Return the entropy as a share of that of uniform attention to all places that are not masked."""
    places = (logits > _MASKED).sum(-1)
    entropies = torch.special.entr(logits.softmax(-1)).sum(-1).masked_fill(places == 0, 0.0)
    share: torch.Tensor = entropies.sum() / places.clamp(min=1).float().log().sum()
    return share
