"""The loss of a step, as seen from the script's calls of `backward`."""

from collections.abc import Callable
from typing import Any

import torch

from guard_agents.frontends.unedited.dry_runs import Witness
from guard_agents.torch_internals.tensors import has_values

_MOST_HELD = 64


class Losses:
    """Adds up the losses between two steps: those of accumulated batches, or of a GAN's two players."""

    def __init__(self) -> None:
        self._terms: list[torch.Tensor] = []
        self._count = 0
        self._unscaled: Any = None
        self._in_last_pass = 0
        self._is_complete = False
        self.factor = 1.0
        """By this the sum is multiplied, so that the mean of the ranks' sums is the job's loss."""
        self.were_scaled = False
        """Whether the script has ever scaled a loss, as a GradScaler does."""
        self.passes = 0
        """How many backward passes there have been since the last step, with a loss or without."""
        self.witnesses: list[Witness] = []
        """Gradients that those passes left. They are kept only while a training is yet to start."""

    def scaled(self, loss: Any) -> None:
        """A GradScaler has scaled this one, for the next `backward`."""
        self._unscaled = loss.detach() if isinstance(loss, torch.Tensor) else None
        self.were_scaled = True

    def backward(self, roots: Any, gradients: Any) -> None:
        unscaled, self._unscaled = self._unscaled, None
        if self._is_complete:
            return
        if self.were_thrown_away:
            self.drop()
        roots = listed(roots if unscaled is None else unscaled)
        if any(isinstance(root, torch.Tensor) and not has_values(root) for root in roots):
            return
        self.passes += 1
        if len(self._terms) > _MOST_HELD:
            self._terms = [self._sum()]
        count = self._count
        for root, gradient in zip(roots, listed(gradients) or [None] * len(roots), strict=False):
            if isinstance(root, torch.Tensor) and root.numel() == 1 and root.is_floating_point():
                # A copy, since a CUDA graph writes the next loss over this one.
                self._terms.append(root.detach().clone() if gradient is None else root.detach() * gradient)
                self._count += 1
        self._in_last_pass = self._count - count

    def ending_with(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Return the closure of a line search, such that its calls after the first add nothing."""

        def first_counts() -> Any:
            loss = closure()
            self._is_complete = True
            return loss

        return first_counts

    @property
    def were_thrown_away(self) -> bool:
        """Whether the script has cleared the gradients of these passes before any update, as in a dry run."""
        return bool(self.witnesses) and all(witness.is_cleared for witness in self.witnesses)

    def are_finite(self) -> bool:
        """It waits for the device."""
        return not self._terms or bool(self._sum().isfinite().all())

    def take(self) -> tuple[torch.Tensor | float, int]:
        """The sum, and the number of its terms."""
        total, count = self._sum() if self._terms else 0.0, self._count
        self.drop()
        return total if self.factor == 1 else total * self.factor, count

    def keep_last(self) -> None:
        """Forget all passes but the last, since an update that nobody saw has used them."""
        self._terms = self._terms[len(self._terms) - self._in_last_pass :]
        self._count = self._in_last_pass
        self.passes = 1

    def drop(self) -> None:
        """Forget the passes so far, which belong to no step."""
        self._terms = []
        self._count = 0
        self.passes = 0
        self.witnesses = []
        self._is_complete = False

    def _sum(self) -> torch.Tensor:
        first, *others = self._terms
        return sum((each.to(first.device).float() for each in others), first)


def listed(value: Any) -> list[Any]:
    """Return the arguments of `backward`, which may be one tensor or several, as a list."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
