"""Finds non-finite values in weights, buffers and optimizer state, sparing those that are meant."""

import math
from collections.abc import Callable, Sequence
from itertools import compress

import torch

from guard_agents.model.watched import SMALL_ELEMENTS, Watched, parameters_of
from guard_agents.tensors.infinities import is_meant, worst_value
from guard_agents.tensors.norms import can_be_non_finite, is_finite, norms
from guard_agents.tensors.subclasses import is_packed
from guard_agents.torch_internals.tensors import versions

Keyed = list[tuple[str, torch.Tensor]]


class FinitenessCheck:
    """Knows which tensors to check, and which held NaN or inf from the start."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self.exempt: set[str] = set()
        """Masks and observers hold inf from the start."""
        self._known: set[str] = set()
        self._large_versions: dict[str, tuple[int, int]] = {}
        self.reindex()

    def reindex(self) -> None:
        watched = self._watched
        unseen = [(key, tensor) for key, tensor in self.model_tensors() if key not in self._known]
        self._known.update(key for key, _ in unseen)
        self.exempt.update(
            key for key, tensor in self._not_finite(unseen) if self._is_placeholder(key, tensor)
        )
        optimized = {id(p) for optimizer in watched.optimizers.values() for p in parameters_of(optimizer)}
        parameters = self._checkable(list(watched.parameters.items()))
        self._trained = [
            (key, p) for key, p in parameters if p.requires_grad and (id(p) in optimized or not optimized)
        ]
        self.trained = [p for _, p in self._trained]
        self._frozen = [(key, p) for key, p in parameters if id(p) in optimized and not p.requires_grad]
        """An optimizer holds them, so they may thaw in any step."""
        self._frozen_versions = versions([p for _, p in self._frozen])

    def _is_placeholder(self, key: str, tensor: torch.Tensor) -> bool:
        """Of a tensor that is not finite when first seen. A buffer may wait for its values like that."""
        if key in self._watched.parameters:
            return is_packed(tensor) or is_meant(worst_value(tensor), given=True)
        return not key.endswith(("running_mean", "running_var"))

    def _checkable(self, tensors: Keyed) -> Keyed:
        return [
            (key, tensor) for key, tensor in tensors if can_be_non_finite(tensor) and key not in self.exempt
        ]

    def model_tensors(self) -> Keyed:
        return self._checkable([*self._watched.parameters.items(), *self._watched.buffers().items()])

    def moments(self) -> Keyed:
        """Optimizer state, under its parameter's key."""
        key_of = self._watched.key_of
        return self._checkable(
            [
                (key_of[id(parameter)], value)
                for optimizer in self._watched.optimizers.values()
                for parameter, state in optimizer.state.items()
                if id(parameter) in key_of
                for value in state.values()
                if isinstance(value, torch.Tensor) and value.dim()
            ]
        )

    def changed_by_a_step(self, with_weights: Callable[[], bool]) -> Keyed:
        """Frozen weights and large constant buffers wait for the audit."""
        if self._frozen:
            self._notice_thawed()
        buffers = [
            (key, buffer)
            for key, buffer in self._watched.buffers().items()
            if buffer.numel() <= SMALL_ELEMENTS or self._has_changed(key, buffer)
        ]
        return (self._trained if with_weights() else []) + self._checkable(buffers)

    def _notice_thawed(self) -> None:
        """A step may freeze a weight again before it ends, as a GAN's does, so a write counts too."""
        frozen, before = self._frozen, self._frozen_versions
        now = versions([p for _, p in frozen])
        thawed = [
            p.requires_grad or p.grad is not None or old != new
            for (_, p), old, new in zip(frozen, before, now, strict=True)
        ]
        if any(thawed):
            self._trained = self._trained + list(compress(frozen, thawed))
            self.trained = [p for _, p in self._trained]
            self._frozen = [each for each, has_thawed in zip(frozen, thawed, strict=True) if not has_thawed]
            self._frozen_versions = versions([p for _, p in self._frozen])

    def _has_changed(self, key: str, buffer: torch.Tensor) -> bool:
        before, self._large_versions[key] = self._large_versions.get(key), (id(buffer), *versions([buffer]))  # type: ignore[assignment]
        return before != self._large_versions[key]

    def non_finite(self, tensors: Keyed, measured: Sequence[float] | None = None) -> list[str]:
        """The keys of the tensors that hold NaN or inf. A buffer of -inf is a mask, whenever it is made."""
        bad = (
            key
            for key, tensor in self._not_finite(tensors, measured)
            if not (key in self._watched.buffer_slots and is_meant(worst_value(tensor), given=False))
        )
        return list(dict.fromkeys(bad))

    def model_is_finite(self) -> bool:
        """On this rank."""
        return not self.non_finite(self.model_tensors())

    def _not_finite(self, tensors: Keyed, measured: Sequence[float] | None = None) -> Keyed:
        if measured is None:
            measured = norms([tensor for _, tensor in tensors], self._watched.device).tolist()
        if math.isfinite(sum(measured)):
            return []
        suspects = (keyed for keyed, norm in zip(tensors, measured, strict=True) if not math.isfinite(norm))
        return [(key, tensor) for key, tensor in suspects if not is_finite(tensor)]
