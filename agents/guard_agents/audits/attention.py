"""Attention logits that keep growing, which comes before the loss of a transformer rises."""

import math
from functools import partial
from itertools import islice, pairwise
from typing import Any

import torch
import torch.nn.functional as F

from guard.records import Incident, Kind, Settings
from guard_agents.audits.audit import Audit
from guard_agents.audits.computation.graph import RESHAPES
from guard_agents.audits.finding import finding
from guard_agents.audits.taps import Taps
from guard_agents.model.watched import Watched
from guard_agents.tensors.shards import local
from guard_agents.torch_internals.graphs import Value, value_of

_MOST_POSITIONS = 256
_RISES = 2
_LEAST_GROWTH = 4.0
_HIGH_LOGIT, _FAST_LOGIT = 1000.0, 200.0
"""From where slow growth counts, and from where growth that outpaces the steps does."""
_NOISE = 0.8
_ADJUSTMENTS = RESHAPES | {"Add", "Sub", "Mul", "Div", "MaskedFill", "Where", "Tanh", "Clamp", "Cat"}
"""What may lie between the product of queries and keys and its softmax: scales, masks, biases and caps."""
_MOST_ADJUSTMENTS = 32


class AttentionGrowth(Audit):
    """Healthy logits grow too, and may stay high. Only both together count."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._peaks: dict[str, list[torch.Tensor]] = {}
        self._rising: dict[str, list[tuple[int, float]]] = {}
        """Each layer's largest logit at the audits since it last fell clearly."""

    def open(self, step: int, settings: Settings) -> list[Incident]:
        self._rising = {key: [each for each in rise if each[0] < step] for key, rise in self._rising.items()}
        return []

    def listen(self, taps: Taps) -> None:
        taps.on_function(F, "scaled_dot_product_attention", partial(self.safely, self._note_fused, taps))
        for owner in (torch, torch.Tensor):  # `F.softmax` calls the method
            taps.on_function(owner, "softmax", partial(self.safely, self._note_softmax, taps))

    def summary(self) -> dict[str, float]:
        peaks = {key: max(map(float, each)) for key, each in self._peaks.items()}
        return {key: peak for key, peak in peaks.items() if math.isfinite(peak)}

    def conclude(self, summaries: list[Any], step: int, explained: set[Kind]) -> list[Incident]:
        for key in dict.fromkeys(key for each in summaries for key in each):
            peak, rise = max(each.get(key, 0.0) for each in summaries), self._rising.get(key)
            self._rising[key] = [*(rise if rise and peak > _NOISE * rise[-1][1] else []), (step, peak)]
        growing = {
            key: rise[-1 - _RISES :]
            for key, rise in self._rising.items()
            if _keeps_growing(rise) and key in self._watched.modules
        }
        if not growing or Kind.ATTENTION_GROWTH in explained:
            return []
        keys = sorted(growing, key=lambda key: -growing[key][-1][1])
        sizes = ", ".join(f"{peak:.3g} at step {at}" for at, peak in growing[keys[0]])
        text = f"the attention logits of {{}} keep growing ({sizes}), which often ends in a divergence"
        advice = "Normalise the queries and keys (QK-norm), or lower the learning rate"
        return finding(self._watched, step, Kind.ATTENTION_GROWTH, keys, text, advice)

    def close(self) -> None:
        self._peaks = {}

    def _note_fused(self, taps: Taps, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        """The kernel keeps its logits to itself, so those of one sample's first positions are made anew."""
        named = dict(zip(("query", "key"), args, strict=False)) | kwargs
        query, key = local(named["query"]), local(named["key"])
        if query.is_nested or not (query.numel() and key.numel()) or (layer := taps.running_module()) is None:
            return
        if query.dim() == key.dim() == 4:
            heads_per_key = max(1, query.shape[1] // key.shape[1])
            query, key = query[:1, ::heads_per_key], key[:1]
        query, key = (each[..., :_MOST_POSITIONS, :].float() for each in (query, key))
        scale = named.get("scale") or query.shape[-1] ** -0.5
        self._peaks.setdefault(layer, []).append((query @ key.mT).max() * scale)

    def _note_softmax(self, taps: Taps, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        logits = local(args[0] if args else kwargs["input"])
        if (
            logits.dim() < 3
            or logits.is_nested
            or not logits.numel()
            or (layer := taps.running_module()) is None
        ):
            return
        if is_a_product_of_activations(value_of(args[0] if args else kwargs["input"])):
            self._peaks.setdefault(layer, []).append(logits.max())


def is_a_product_of_activations(logits: Value | None) -> bool:
    """Tell attention from any other softmax, such as a detector's over the bins of a box."""
    values = [logits] if logits else []
    for value in islice(values, _MOST_ADJUSTMENTS):
        if value.operation in ("Bmm", "Baddbmm"):
            return True
        if value.operation in _ADJUSTMENTS:
            values += filter(None, value.inputs)
    return False


def _keeps_growing(rise: list[tuple[int, float]]) -> bool:
    if len(rise) <= _RISES or not all(a[1] < b[1] for a, b in pairwise(rise[-1 - _RISES :])):
        return False
    step, peak = rise[-1]
    if peak >= _HIGH_LOGIT:
        return peak >= _LEAST_GROWTH * rise[0][1]
    halfway = [earlier for at, earlier in rise if 0.5 * step <= at < step]
    return peak >= _FAST_LOGIT and peak >= _LEAST_GROWTH * min(halfway, default=peak)
