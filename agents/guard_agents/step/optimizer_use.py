"""How the step uses its optimizers: whether at all, and whether for one loss or for several."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from guard.policy import remedies
from guard.records import Action
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.step.verdict import Verdict
from guard_agents.torch_internals.hooks import backward_pass

_STEPS_REMEMBERED = 100
_STEPS_AS_PROOF = 3
"""A script that goes over from one optimizer to another shows it in one."""


class OptimizerUse:
    """Optimizers share a loss if the same backward passes reach them, and none comes between their updates.

    It hooks two parameters of each optimizer, and nothing if there is only one.
    """

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._passes: Counter[tuple[int, int]] = Counter()
        """Since the last update, by the places of the optimizer and of the parameter."""
        self._reached_by: defaultdict[int, set[int | None]] = defaultdict(set)
        """The numbers of those passes, by the optimizer's place."""
        self._updated: set[int] = set()
        self._updated_before: set[int] = set()
        self._differs = False
        self._steps: deque[bool] = deque(maxlen=_STEPS_REMEMBERED)
        self._has_updated = False

    @property
    def is_adversarial(self) -> bool:
        """On this rank."""
        return any(self._steps) and sum(self._steps) >= min(_STEPS_AS_PROOF, len(self._steps))

    def inert_actions(self) -> list[Action]:
        """On this rank, the remedies that would change nothing."""
        is_by_hand = len(self._steps) >= _STEPS_AS_PROOF and not self._has_updated
        adapters = [] if is_by_hand else self._watched.adapters
        return remedies.inert_actions(adapters)

    @contextmanager
    def attached(self) -> Iterator[None]:
        optimizers = list(self._watched.optimizers.values())
        with ExitStack() as hooks:
            for place, optimizer in enumerate(optimizers if len(optimizers) > 1 else ()):
                after = torch.compiler.disable(partial(self._after_update, place))
                hooks.enter_context(optimizer.register_step_post_hook(after))
                trainable = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
                for end, parameter in enumerate(trainable[:1] + trainable[-1:]):
                    hook = partial(self._on_gradient, (place, end))
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield

    def end_step(self, verdict: Verdict) -> None:
        self._end_round()
        self._has_updated |= verdict.landed
        if not verdict.overflowed:  # a scaler leaves out the update of just those optimizers that overflow
            self._steps.append(self._differs)
        self._differs = False

    def _on_gradient(self, source: tuple[int, int], _: torch.Tensor) -> None:
        self._end_round()
        self._passes[source] += 1
        self._reached_by[source[0]].add(backward_pass())

    def _after_update(self, place: int, *_: Any) -> None:
        self._updated.add(place)

    def _end_round(self) -> None:
        """A round is some backward passes, and the updates that follow them."""
        if not (updated := self._updated):
            return
        take_turns = bool(self._updated_before) and updated.isdisjoint(self._updated_before)
        passes = {max(self._passes[place, 0], self._passes[place, 1]) for place in updated}
        # Where gradients are assigned by hand, nothing shows that the loss is shared.
        self._differs |= take_turns or len(passes - {0}) > 1 or (len(updated) > 1 and not self._passes)
        numbers = [each for place in updated if (each := self._reached_by[place]) and None not in each]
        self._differs |= any(left.isdisjoint(right) for left, right in pairwise(numbers))
        self._updated_before = updated
        self._updated = set()
        self._passes.clear()
        self._reached_by.clear()
