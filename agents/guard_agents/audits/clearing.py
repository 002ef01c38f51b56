"""Gradients that pile up from update to update."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from guard.records import Incident, Kind
from guard_agents.audits.audit import Audit
from guard_agents.audits.finding import finding
from guard_agents.model.watched import Watched
from guard_agents.step.context import Gradients
from guard_agents.step.runner import StepResult
from guard_agents.tensors.cuda_graphs import is_capturing
from guard_agents.tensors.shards import is_sharded

_UPDATES = 8


@dataclass
class _Witness:
    """One parameter of an optimizer."""

    parameter: torch.Tensor
    hooks: ExitStack = field(default_factory=ExitStack)
    held_values: list[torch.Tensor | bool] = field(default_factory=list)
    """Whether its `.grad` did, as each backward pass reached it."""
    was_added_to: bool = False
    """`autograd.grad` reaches it too, and adds nothing."""
    updates: int = 0


class UnclearedGradients(Audit):
    """Accumulation, and a GAN's two passes, still find the gradient cleared once for each update."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._witnesses: dict[int, _Witness | None] = {}
        """By the optimizer's place. None once it has given its answer."""

    def after_step(self, result: StepResult) -> list[Incident]:
        found = []
        for place, reading in result.context.gradients.items():
            if place not in self._witnesses:
                self._witnesses[place] = self._choose(reading)
            elif (witness := self._witnesses[place]) is not None:
                witness.updates += 1
                piles_up = witness.was_added_to and bool(witness.held_values) and all(witness.held_values)
                witness.held_values, witness.was_added_to = [], False
                if not piles_up or witness.updates == _UPDATES:
                    witness.hooks.close()
                    self._witnesses[place] = None
                    found += self._finding(witness, result.context.index) if piles_up else []
        return found

    def close(self) -> None:
        for witness in filter(None, self._witnesses.values()):
            witness.hooks.close()
        self._witnesses = {}

    def _choose(self, reading: Gradients) -> _Witness | None:
        fed = [each for each, norm in zip(reading.parameters, reading.norms, strict=True) if norm]
        plain = [each for each in fed if each.requires_grad and each.is_leaf and not is_sharded(each)]
        if not plain:
            return None
        witness = _Witness(parameter := min(plain, key=torch.numel))

        def look() -> None:
            held = parameter.grad
            witness.held_values.append(held is not None and not held.is_sparse and held.detach().any())

        def before_adding(_: torch.Tensor) -> None:
            if not is_capturing():
                self.safely(look)

        def after_adding(_: torch.Tensor) -> None:
            witness.was_added_to = True

        witness.hooks.enter_context(parameter.register_hook(before_adding))
        witness.hooks.enter_context(parameter.register_post_accumulate_grad_hook(after_adding))
        return witness

    def _finding(self, witness: _Witness, step: int) -> list[Incident]:
        text = (
            f"gradients are not cleared: for {_UPDATES} updates in a row, every backward pass added to an "
            "earlier gradient of {}"
        )
        key = self._watched.key_of[id(witness.parameter)]
        advice = "Call `zero_grad()` on its optimizer once for each update"
        return finding(self._watched, step, Kind.UNCLEARED_GRADIENTS, [key], text, advice)
