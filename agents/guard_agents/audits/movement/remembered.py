"""The rule for a remembered `state_dict` that is no copy, and so moves on with the weights."""

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from guard.records import Incident, Kind
from guard_agents.audits.finding import calling_line, is_called_by_the_guard, warning
from guard_agents.model.watched import Watched
from guard_agents.tensors.shards import address_of
from guard_agents.tensors.spot_samples import spot_sample

_DEEPEST = 3
_MOST_KEPT = 16


class _Taken(NamedTuple):
    """One trained tensor of a `state_dict`, as it was when the script took that."""

    tensor: weakref.ref[torch.Tensor]
    sample: torch.Tensor
    step: int
    line: str | None
    replaces_unused: bool
    """The same line took one before and never used it, as a script does that keeps its best weights."""


class RememberedStates:
    """Judges a `state_dict` when it is saved or loaded. Until then it may be meant as a live view."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._taken: list[_Taken] = []
        self._unused = Counter[str | None]()

    def note_taken(self, module: nn.Module, state: Any, step: int) -> None:
        if not isinstance(state, dict) or is_called_by_the_guard():
            return
        weight = self._last_trained(module)
        if weight is None:
            return
        tensor = next((each for each in reversed(state.values()) if _is_view_of(each, weight)), None)
        if tensor is not None:
            line = calling_line()
            taken = _Taken(weakref.ref(tensor), spot_sample([tensor]), step, line, self._unused[line] > 0)
            self._taken = [*(each for each in self._taken[-_MOST_KEPT:] if each.tensor() is not None), taken]
            self._unused[line] += 1

    def judge_use(self, state: Any, step: int, loaded_into: nn.Module | None) -> Incident | None:
        """Call this when `state`, which may hold a `state_dict`, has been saved or loaded."""
        held = {id(tensor): (tensor, each) for each in self._taken if (tensor := each.tensor()) is not None}
        used = [held[id(each)] for each in _values_in(state, _DEEPEST) if id(each) in held] if held else []
        for tensor, taken in used:
            self._unused[taken.line] = 0
            is_own = loaded_into is not None and any(_is_view_of(tensor, p) for p in loaded_into.parameters())
            if not (is_own or taken.replaces_unused) or step <= taken.step:
                continue
            if not torch.equal(spot_sample([tensor]), taken.sample):
                use = "saved" if loaded_into is None else "loaded"
                text = (
                    f"the `state_dict()` that is {use} at {calling_line()} "
                    f"holds the weights of step {step}, and not those of step {taken.step}: it shares the "
                    "model's memory, and was never copied"
                )
                advice = "Keep `copy.deepcopy(model.state_dict())`"
                return warning(step, Kind.SHARED_STATE, text, advice, taken.line)
        return None

    def _last_trained(self, module: nn.Module) -> torch.Tensor | None:
        """It searches from the end, since a script that keeps an average takes a state in every step."""
        pending, seen = [module], set()
        while pending:
            layer = pending.pop()
            if id(layer) not in seen:
                seen.add(id(layer))
                for weight in layer.parameters(recurse=False):
                    if weight.requires_grad and id(weight) in self._watched.key_of:
                        return weight
                pending += layer.children()
        return None


def _is_view_of(thing: Any, weight: torch.Tensor) -> bool:
    is_plain = type(thing) is torch.Tensor and type(weight) is nn.Parameter and thing.layout is torch.strided
    return is_plain and thing.numel() > 0 and address_of(thing) == address_of(weight) != 0


def _values_in(thing: Any, depth: int) -> Iterator[Any]:
    if depth and isinstance(thing, dict):
        for value in list(dict.values(thing)):
            yield value
            yield from _values_in(value, depth - 1)
