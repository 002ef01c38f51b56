"""Finds out which parameter each entry of a saved optimizer belongs to.

A plain optimizer state names parameters by position, and pruning moves a weight behind its bias. The file
does not say whether the optimizer was built before or after that, so the shapes must decide.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from guard_agents.loading.contents import SavedOptimizer
from guard_agents.loading.keys import match_keys
from guard_agents.loading.live_model import LiveModel
from guard_agents.loading.selection import Selection
from guard_agents.loading.weight_forms import Form, Weight, shape_of

_SHAPED_LIKE_PARAMETER = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"),
    *("acc_delta", "sum", "ax", "prev", "step_size", "variance"),
}


@dataclass(frozen=True)
class SavedParameter:
    """One parameter of the model that was saved."""

    weight: str
    """The live weight that it is part of."""
    saved: Weight
    position: int
    """In the saved state dict."""

    @property
    def module(self) -> str:
        return self.weight.rpartition(".")[0]


Assignment = dict[str, str]
"""The saved entry of the model for each parameter id of the saved optimizer."""


class OptimizerMatcher:
    """Pairs the entries of a saved optimizer with the saved weights."""

    def __init__(
        self, selection: Selection, target: LiveModel, optimizer: torch.optim.Optimizer, ordered: bool
    ) -> None:
        self._selection, self._target, self._optimizer, self._ordered = selection, target, optimizer, ordered
        positions = {key: position for position, key in enumerate(selection.state)}
        self._slots: dict[int, list[SavedParameter]] = {}
        """By the id of a live parameter. The first parameter of a weight stands for all of the weight."""
        for key, weight in target.weights.items():
            first, source = next(weight.trained_entries()).value, selection.source_of(key)
            if isinstance(first, torch.nn.Parameter) and source is not None:
                slots = [
                    SavedParameter(key, entry, positions[entry.key]) for entry in source.trained_entries()
                ]
                self._slots.setdefault(id(first), slots)
        self._in_model = {id(parameter) for parameter in target.model.parameters()}

    def assignments(self, saved: SavedOptimizer) -> list[Assignment]:
        """Every reading of the saved optimizer that fits. More than one means that it is ambiguous."""
        ids = [identifier for group in saved.groups for identifier in group["params"]]
        names = [name for group in saved.groups for name in group.get("param_names", ())]
        if len(names) != len(ids):
            names = ids
        if not all(name.isdigit() for name in names):
            named = self._by_name(dict(zip(names, ids, strict=True)))
            if named or names is ids:
                return [named] if named and self._fits(saved, named) else []
        readings = [self._by_position(saved, order) for order in (self._saved_order, self._built_order)]
        fitting = [reading for reading in readings if reading and self._fits(saved, reading)]
        if not fitting and (as_it_is := self._by_position(saved, list)) and self._fits(saved, as_it_is):
            return [as_it_is]
        return fitting

    def _by_name(self, ids: dict[str, str]) -> Assignment:
        selection = self._selection
        ours = f"{selection.part.removeprefix('models.')}/"
        ids = {name.removeprefix(ours): identifier for name, identifier in ids.items()}
        # An optimizer that was built before pruning knows `weight_orig` as `weight`.
        entries = {weight.key: weight.main.key for weight in selection.saved.values()}
        entries |= {key: key for key in selection.state}
        found = {ids[name]: entries[name] for name in ids if name in entries}
        for longer, shorter in ((ids, entries), (entries, ids)):  # either side may carry the wrappers
            for short, long in match_keys(longer, shorter).pairs.items():
                name, entry = (long, short) if longer is ids else (short, long)
                found.setdefault(ids[name], entries[entry])
        return found

    def _by_position(
        self, saved: SavedOptimizer, order: Callable[[list[SavedParameter]], list[SavedParameter]]
    ) -> Assignment | None:
        live_groups = [group["params"] for group in self._optimizer.param_groups]
        sizes = [len(group["params"]) for group in saved.groups]
        for groups in (live_groups, [list(self._target.model.parameters())]):
            keys = [list(self._keys_of(parameters, order)) for parameters in groups]
            if list(map(len, keys)) == sizes:
                ids = [identifier for group in saved.groups for identifier in group["params"]]
                flat = [key for group in keys for key in group]
                return {identifier: key for identifier, key in zip(ids, flat, strict=True) if key is not None}
        return None

    def _keys_of(
        self, parameters: list[Any], order: Callable[[list[SavedParameter]], list[SavedParameter]]
    ) -> Iterator[str | None]:
        ordered = iter(
            order([slot for parameter in parameters for slot in self._slots.get(id(parameter), ())])
        )
        for parameter in parameters:
            if id(parameter) not in self._in_model:
                yield None
            for _ in self._slots.get(id(parameter), ()):
                yield next(ordered).saved.key

    def _saved_order(self, slots: list[SavedParameter]) -> list[SavedParameter]:
        """As `parameters()` of the saved model gave them."""
        if self._ordered:
            return self._rearranged(slots, lambda slot: slot.position)
        return self._rearranged(
            slots, lambda slot: (slot.saved.key != self._saved_name(slot), self._built_at(slot))
        )

    def _built_order(self, slots: list[SavedParameter]) -> list[SavedParameter]:
        """As they were before any pruning."""
        return self._rearranged(slots, self._built_at)

    def _rearranged(
        self, slots: list[SavedParameter], key: Callable[[SavedParameter], Any]
    ) -> list[SavedParameter]:
        """Sorts within the modules whose parameters may have moved, and leaves the user's order otherwise."""
        by_module = defaultdict(list)
        for slot in slots:
            by_module[slot.module].append(slot)
        queues = {
            name: iter(sorted(own, key=key) if self._has_moved(own) else own)
            for name, own in by_module.items()
        }
        return [next(queues[slot.module]) for slot in slots]

    def _has_moved(self, own: list[SavedParameter]) -> bool:
        if any(self._target.weights[slot.weight].form is not Form.PLAIN for slot in own):
            return True
        if any(slot.saved.key != self._saved_name(slot) for slot in own):
            return True
        return self._ordered and sorted(own, key=self._built_at) != sorted(
            own, key=lambda slot: slot.position
        )

    def _saved_name(self, slot: SavedParameter) -> str:
        return self._selection.match.pairs[slot.weight]

    def _built_at(self, slot: SavedParameter) -> int:
        order = self._target.parameter_order(slot.module)
        return order.index(slot.weight) if slot.weight in order else len(order)

    def _fits(self, saved: SavedOptimizer, assignment: Assignment) -> bool:
        return all(
            shape_of(value) in (None, shape_of(self._selection.state[key]))
            for identifier, key in assignment.items()
            for slot, value in saved.state.get(identifier, {}).items()
            if slot in _SHAPED_LIKE_PARAMETER
        )
