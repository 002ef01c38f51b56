"""Repairs the masks that the user made with `torch.nn.utils.prune`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune

from guard.records import Settings
from guard_agents.model.user_masks import UserMask
from guard_agents.model.watched import Watched, child_key
from guard_agents.remedies.masks import empty_channels, with_live_channels
from guard_agents.torch_internals.modules import pruned_name


class _Repair(NamedTuple):
    """One of the user's masks, with its values before and after a repair."""

    mask: torch.Tensor
    before: torch.Tensor
    after: torch.Tensor


class MaskRepairs:
    """Repairs a mask just before it is used, since the user's step may have only just made it."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._settings = Settings()
        self._replaced: dict[str, _Repair] = {}
        self._apply_mask: Any = prune.BasePruningMethod.apply_mask
        # One function for the whole run, or compiled code would be compiled again on every step.
        self._stand_in = torch.compiler.disable(lambda method, module: self._repair_and_apply(method, module))

    @contextmanager
    def in_effect(self, settings: Settings) -> Iterator[None]:
        """A hook would miss the modules that the step is yet to prune, so PyTorch's method is replaced."""
        self._settings = settings
        prune.BasePruningMethod.apply_mask = self._stand_in  # type: ignore[method-assign]
        try:
            yield
        finally:
            prune.BasePruningMethod.apply_mask = self._apply_mask  # type: ignore[method-assign]

    def _repair_and_apply(self, method: Any, module: nn.Module) -> Any:
        watched, settings, name = self._watched, self._settings, pruned_name(method)
        # Pruning has renamed the parameter, perhaps since the watched objects were last indexed.
        if key := watched.key_of.get(id(getattr(module, f"{name}_orig"))):
            found = UserMask(child_key(watched.owner_key(key), f"{name}_orig"), module, name)
            dense = watched.where(found.key) in settings.dense
            if dense or settings.live_channels:
                self._repair(found, dense)
        return self._apply_mask(method, module)

    @torch.no_grad()
    def _repair(self, found: UserMask, dense: bool) -> None:
        mask = found.mask
        if dense and not mask.all():
            repaired = torch.ones_like(mask)
        elif empty_channels(mask):
            repaired = with_live_channels(mask, found.original)
        else:
            return
        self._replaced[found.key] = _Repair(mask, mask.bool().cpu(), repaired.bool().cpu())
        mask.copy_(repaired)

    @torch.no_grad()
    def take_back(self) -> None:
        """Give the masks back as the user made them, after a trial. One that was made since stays."""
        for repair in self._replaced.values():
            if torch.equal(repair.mask.bool().cpu(), repair.after):
                repair.mask.copy_(repair.before)
        self._replaced.clear()
