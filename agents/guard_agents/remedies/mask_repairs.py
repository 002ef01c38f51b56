"""Repairs the masks that the user made with `torch.nn.utils.prune`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from guard.records import Settings
from guard_agents.model.user_masks import UserMask
from guard_agents.model.watched import Watched, child_key
from guard_agents.remedies.masks import empty_channels, with_live_channels
from guard_agents.torch_internals.modules import pruned_name


class MaskRepairs:
    """Repairs a mask just before it is used, since the user's step may have only just made it."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._settings = Settings()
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
                _repair(found, dense)
        return self._apply_mask(method, module)


@torch.no_grad()
def _repair(found: UserMask, dense: bool) -> None:
    if dense and not found.mask.all():
        found.mask.fill_(1)
    elif empty_channels(found.mask):
        found.mask.copy_(with_live_channels(found.mask, found.original))
