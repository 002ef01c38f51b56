"""The loss of a step, as seen from the script's calls of `backward`."""

from typing import Any

import torch

_MOST_HELD = 64


class Losses:
    """Adds up the losses between two steps: those of accumulated batches, or of a GAN's two players."""

    def __init__(self) -> None:
        self._terms: list[torch.Tensor] = []
        self._count = 0
        self._unscaled: Any = None

    def scaled(self, loss: Any) -> None:
        """A GradScaler has scaled this one, for the next `backward`."""
        self._unscaled = loss.detach() if isinstance(loss, torch.Tensor) else None

    def backward(self, roots: Any, gradients: Any) -> None:
        unscaled, self._unscaled = self._unscaled, None
        roots = _listed(roots if unscaled is None else unscaled)
        for root, gradient in zip(roots, _listed(gradients) or [None] * len(roots), strict=False):
            if isinstance(root, torch.Tensor) and root.numel() == 1 and root.is_floating_point():
                # A copy, since a CUDA graph writes the next loss over this one.
                self._terms.append(root.detach().clone() if gradient is None else root.detach() * gradient)
                self._count += 1
        if len(self._terms) > _MOST_HELD:
            self._terms = [self._sum()]

    def take(self) -> tuple[torch.Tensor | float, int]:
        """The sum, and the number of its terms."""
        total, count = self._sum() if self._terms else 0.0, self._count
        self._terms, self._count = [], 0
        return total, count

    def _sum(self) -> torch.Tensor:
        first, *others = self._terms
        return sum((each.to(first.device).float() for each in others), first)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
