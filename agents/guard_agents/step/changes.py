"""Notices when the script changes the form of its model."""

from enum import Flag, auto

import torch

from guard_agents.model.user_masks import user_masks
from guard_agents.model.watched import Watched
from guard_agents.step.finiteness import FinitenessCheck
from guard_agents.step.undo import Undo
from guard_agents.torch_internals.modules import own_buffers
from guard_agents.torch_internals.tensors import versions


class Change(Flag):
    """What was done to the model."""

    FORM = auto()
    """Layers or groups were added, replaced or pruned."""
    NAMES = auto()
    """Parameters have other names."""
    PARAMETERS = auto()
    """There are other parameters, or they are grouped otherwise."""


NO_CHANGE = Change(0)


class ModelChanges:
    """Keeps the parts that index the model up to date."""

    def __init__(self, watched: Watched, finiteness: FinitenessCheck, undo: Undo) -> None:
        self._watched = watched
        self._finiteness = finiteness
        self._undo = undo
        self._masks = list(user_masks(watched))
        self._masks_counted: list[int] = []
        self._sparsity: float | None = None

    def refresh(self) -> bool:
        """Catch up with a model that has changed its form. Returns whether it has."""
        if not self._watched.refresh():
            return False
        self._finiteness.reindex()
        self._undo.reassess()
        self._masks = list(user_masks(self._watched))
        return True

    def reindex(self) -> None:
        """Call this after a restore, which may have cast tensors or changed which are trained."""
        self._finiteness.reindex()

    def look(self) -> Change:
        """Catch up as `refresh` does, and return what has changed on this rank."""
        watched = self._watched
        parameters = watched.parameters
        group_sizes = watched.group_sizes
        if not self.refresh():
            return NO_CHANGE
        change = Change.FORM
        if parameters.keys() != watched.parameters.keys():
            change |= Change.NAMES
        are_others = set(map(id, parameters.values())) != set(map(id, watched.parameters.values()))
        if are_others or group_sizes != watched.group_sizes:
            change |= Change.PARAMETERS
        return change

    def user_sparsity(self) -> float | None:
        """Return the sparsity of the user's own masks, which are counted only when they have changed."""
        if self._masks and (marks := self._mask_marks()) != self._masks_counted:
            masks = [found.mask for found in user_masks(self._watched)]
            kept = torch.stack([mask.count_nonzero() for mask in masks]).sum().item() if masks else 0
            self._masks_counted = marks
            self._sparsity = 1 - kept / sum(mask.numel() for mask in masks) if masks else None
        return self._sparsity

    def _mask_marks(self) -> list[int]:
        found = (own_buffers(each.module).get(f"{each.name}_mask") for each in self._masks)
        masks = [mask for mask in found if mask is not None]
        return [*map(id, masks), *versions(masks)]
