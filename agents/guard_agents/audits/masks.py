"""Pruning that has gone wrong without a sign."""

from typing import Any

import torch
from torch import nn

from guard.records import Incident, Kind, Settings
from guard_agents.audits.audit import Audit
from guard_agents.audits.computation.graph import Graph
from guard_agents.audits.finding import finding
from guard_agents.model.user_masks import user_masks
from guard_agents.model.watched import Watched, child_key
from guard_agents.remedies.pruner import Pruner
from guard_agents.tensors.shards import local
from guard_agents.tensors.subclasses import is_wrapper
from guard_agents.torch_internals.graphs import value_of
from guard_agents.torch_internals.modules import own_parameters

_SPARSE_FROM = 0.1
_FEWEST_ELEMENTS = 16


def emptied_layers(watched: Watched, pruner: Pruner, step: int) -> list[Incident]:
    keys = [found.key for found in user_masks(watched) if found.name != "bias" and not found.mask.any()]
    return finding(
        watched,
        step,
        Kind.EMPTY_LAYER,
        keys + pruner.emptied_layers,
        "pruning has removed every weight of {}, so nothing passes through",
        "Global pruning does this to the layer with the smallest weights: prune per layer, or exclude it",
    )


class PruningAudit(Audit):
    """Looks at the masks and the zeros at both ends of a window."""

    def __init__(self, watched: Watched, pruner: Pruner) -> None:
        self._watched = watched
        self._pruner = pruner
        self._regrowth = Regrowth(watched)

    def open(self, step: int, settings: Settings) -> list[Incident]:
        return self._look(step)

    def summary(self) -> bool:
        return True

    def conclude(self, summaries: list[Any], step: int, explained: set[Kind]) -> list[Incident]:
        return self._look(step)

    def _look(self, step: int) -> list[Incident]:
        return emptied_layers(self._watched, self._pruner, step) + self._regrowth.audit(self._pruner, step)


def stale_masks(watched: Watched, graph: Graph, last_older_node: int) -> list[str]:
    """Return the masked weights that the loss reads although they were built before the step began.

    A pruning hook that runs builds a new `.weight` in every forward pass. An idle layer's is in no graph.
    """
    built = {found.key: value_of(getattr(found.module, found.name)) for found in user_masks(watched)}
    read = {key: value for key, value in built.items() if value is not None and value in graph}
    return [key for key, value in read.items() if value.number <= last_older_node]


def stale_mask_warning(watched: Watched, step: int, keys: list[str]) -> list[Incident]:
    text = "the pruning hook of {} did not run, so the step trained through an outdated masked weight"
    advice = (
        "That happens where a parent reads the weight without calling the layer, as `MultiheadAttention` "
        "does with `out_proj`"
    )
    return finding(watched, step, Kind.STALE_MASK, keys, text, advice)


class Regrowth:
    """Remembers which weights were pruned with no mask to hold them at zero."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._sparsity: dict[str, float] = {}
        self._guards_own: set[str] = set()
        self._began_at_zero: set[str] = set()
        """Their zeros are those that no gradient has reached yet."""

    @torch.no_grad()
    def audit(self, pruner: Pruner, step: int) -> list[Incident]:
        watched = self._watched
        self._guards_own.update(pruner.pruned)
        masked = {*self._guards_own, *(found.key for found in user_masks(watched))}
        weights = {
            child_key(key, name): local(weight)
            for key, module in watched.modules.items()
            for name, weight in own_parameters(module).items()
            if weight is not None
            and weight.requires_grad
            and weight.dim() > 1
            and local(weight).numel() >= _FEWEST_ELEMENTS
            and weight.layout is torch.strided
            and not is_wrapper(local(weight))
            and child_key(key, name) not in masked
            and not isinstance(module, nn.Embedding)  # zero rows there are padding, or new tokens
        }
        counts = [weight.count_nonzero().to(watched.device) for weight in weights.values()]
        kept = dict(zip(weights, torch.stack(counts).tolist() if counts else [], strict=True))
        now = {key: 1 - kept[key] / weight.numel() for key, weight in weights.items()}
        regrown = [key for key, before in self._sparsity.items() if now.get(key, before) < before / 2]
        change = f"{self._sparsity[regrown[0]]:.0%} to {now[regrown[0]]:.0%}" if regrown else ""
        self._began_at_zero.update(key for key, share in now.items() if share == 1)
        self._sparsity = {
            key: share
            for key, share in now.items()
            if share >= _SPARSE_FROM and key not in self._began_at_zero and _looks_pruned(weights[key])
        }
        return finding(
            watched,
            step,
            Kind.REGROWN_WEIGHTS,
            regrown,
            "the zeros in {} are growing back: its sparsity fell from " + change,
            "If they were pruned, keep a mask on them until training ends, and call `prune.remove` only then",
        )


def _looks_pruned(weight: torch.Tensor) -> bool:
    """Not a patterned start such as an identity, whose values repeat, nor a block that starts at 0."""
    values = weight[weight != 0]
    rows = (weight != 0).reshape(len(weight), -1)
    is_a_block = any(
        bool((rows.all(axis) | ~rows.any(axis)).all() and rows.any(axis).diff().sum() <= 1) for axis in (0, 1)
    )
    return not is_a_block and values[:1024].unique().numel() > min(len(values), 1024) / 4
