"""Notices a gradient that is reversed on its way back, as in domain-adversarial training."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from guard_agents.tensors.trees import tensors_in

_ELEMENTS_COMPARED = 2**16
_OPPOSED = -0.99
"""The cosine of two gradients, of which one is the other times a negative number."""


class Reversals:
    """Listens where the script's own code changes a gradient. It changes none itself.

    An update through such a place climbs a part of the loss on purpose, so earlier weights prove nothing.
    """

    def __init__(self) -> None:
        self._cosines: list[torch.Tensor] = []

    @property
    def were_seen(self) -> bool:
        """It waits for the device."""
        return any(bool(cosine < _OPPOSED) for cosine in self._cosines)

    def listen_behind(self, roots: Any) -> None:
        """Call this before `backward` on the roots, to hear of each custom autograd function."""
        for node in _nodes_behind(roots):
            if isinstance(node, BackwardCFunction):
                node.register_hook(self._after_node)

    def listening_to(self, hook: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
        """Return a tensor's hook that does the same as this one."""

        def heard(gradient: torch.Tensor) -> Any:
            changed = hook(gradient)
            self._compare(gradient, changed)
            return changed

        return heard

    def _after_node(self, passed_on: Any, received: Any) -> None:
        if len(received) == 1:
            for gradient in passed_on:
                self._compare(received[0], gradient)

    def _compare(self, before: Any, after: Any) -> None:
        are_plain = all(
            type(each) is torch.Tensor and each.layout is torch.strided for each in (before, after)
        )
        if are_plain and before.shape == after.shape and before.device == after.device:
            left, right = (
                each.detach().flatten()[:_ELEMENTS_COMPARED].real.float() for each in (before, after)
            )
            self._cosines.append((left * right).sum() / (left.norm() * right.norm()))


def _nodes_behind(roots: Any) -> Iterator[Any]:
    pending = [root.grad_fn for _, root in tensors_in(roots)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]
