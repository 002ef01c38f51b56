"""Notices what the user's code does to the model between steps, and to its form in a step."""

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

    VALUES = auto()
    """A weight or a mask was written to."""
    FORM = auto()
    """Layers or groups were added, replaced or pruned."""
    NAMES = auto()
    """Parameters have other names."""
    PARAMETERS = auto()
    """There are other parameters, or they are grouped otherwise."""


class ModelChanges:
    """Keeps the parts that index the model up to date, and tells when weights or masks were written to."""

    def __init__(self, watched: Watched, finiteness: FinitenessCheck, undo: Undo, *, marks: bool) -> None:
        """Without `marks`, writes go unnoticed: they matter only to a replay."""
        self._marks = marks
        self._watched = watched
        self._finiteness = finiteness
        self._undo = undo
        self._masks = list(user_masks(watched))
        self._masks_counted: list[int] = []
        self._sparsity: float | None = None
        self._left_as: list[int] = []

    def refresh(self) -> bool:
        """Catch up with a model that has changed its form. Returns whether it has."""
        if not self._watched.refresh():
            return False
        self._finiteness.reindex()
        self._undo.reassess()
        self._masks = list(user_masks(self._watched))
        return True

    def mark(self) -> None:
        self._left_as = self._write_marks() if self._marks else []

    def reindex(self) -> None:
        """After a restore, which may have cast tensors or changed which are trained."""
        self._finiteness.reindex()

    def since_mark(self) -> Change:
        """On this rank. It clears the mark."""
        watched = self._watched
        before, groups = watched.parameters, watched.group_sizes
        change = Change.FORM if self.refresh() else Change.VALUES if self.written_since_mark else Change(0)
        self._left_as = []
        if Change.FORM in change:
            if before.keys() != watched.parameters.keys():
                change |= Change.NAMES
            are_others = set(map(id, before.values())) != set(map(id, watched.parameters.values()))
            if are_others or groups != watched.group_sizes:
                change |= Change.PARAMETERS
        return change

    @property
    def written_since_mark(self) -> bool:
        """Whether a weight or a mask was, on this rank."""
        return bool(self._left_as) and self._left_as != self._write_marks()

    def user_sparsity(self) -> float | None:
        """Of the user's own masks, which are counted only when they have changed."""
        if self._masks and (marks := self._mask_marks()) != self._masks_counted:
            masks = [found.mask for found in user_masks(self._watched)]
            kept = torch.stack([mask.count_nonzero() for mask in masks]).sum().item() if masks else 0
            self._masks_counted = marks
            self._sparsity = 1 - kept / sum(mask.numel() for mask in masks) if masks else None
        return self._sparsity

    def _write_marks(self) -> list[int]:
        return versions(list(self._watched.parameters.values())) + self._mask_marks()

    def _mask_marks(self) -> list[int]:
        found = (own_buffers(each.module).get(f"{each.name}_mask") for each in self._masks)
        masks = [mask for mask in found if mask is not None]
        return [*map(id, masks), *versions(masks)]
