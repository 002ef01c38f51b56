"""Understands and repairs the masks that the user made with `torch.nn.utils.prune`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune

from guard.records import Settings
from guard_agents.model.watched import Watched, child_key
from guard_agents.remedies.masks import empty_channels, with_live_channels


class UserMask(NamedTuple):
    key: str
    """Of the `_orig` parameter."""
    module: nn.Module
    name: str

    @property
    def mask(self) -> torch.Tensor:
        mask: torch.Tensor = getattr(self.module, f"{self.name}_mask")
        return mask

    @property
    def original(self) -> torch.Tensor:
        weight: torch.Tensor = getattr(self.module, f"{self.name}_orig")
        return weight


def user_masks(watched: Watched) -> Iterator[UserMask]:
    for key, module in watched.modules.items():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, prune.BasePruningMethod):
                yield UserMask(child_key(key, f"{hook._tensor_name}_orig"), module, hook._tensor_name)


def rebuild_masked_weights(watched: Watched) -> None:
    """After a load, `.weight` would be stale until the next forward pass."""
    for found in user_masks(watched):
        setattr(found.module, found.name, found.mask.to(found.original.dtype) * found.original)


def prune_as_saved(watched: Watched, saved: dict[str, dict[str, Any]]) -> None:
    """Attach or remove masks so that each model has the form that it had when this state was saved."""

    def was_saved(key: str) -> bool:
        model, _, name = key.partition("/")
        return name in saved.get(model, ())

    for found in list(user_masks(watched)):
        if not was_saved(found.key) and was_saved(found.key.removesuffix("_orig")):
            prune.remove(found.module, found.name)
    for module_key, module in watched.modules.items():
        for name in list(module._parameters):
            if all(was_saved(child_key(module_key, name + suffix)) for suffix in ("_orig", "_mask")):
                prune.identity(module, name)


class MaskRepairs:
    """Mends a mask just before it is used, since the user's step may have only just made it."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._settings = Settings()
        self._apply_mask: Any = prune.BasePruningMethod.apply_mask
        # One function for the whole run, or compiled code would be compiled again on every step.
        self._stand_in = torch.compiler.disable(lambda method, module: self._mend_and_apply(method, module))

    @contextmanager
    def in_effect(self, settings: Settings) -> Iterator[None]:
        """A hook would miss the modules that the step is yet to prune, so PyTorch's method is replaced."""
        self._settings = settings
        prune.BasePruningMethod.apply_mask = self._stand_in  # type: ignore[method-assign]
        try:
            yield
        finally:
            prune.BasePruningMethod.apply_mask = self._apply_mask  # type: ignore[method-assign]

    def _mend_and_apply(self, method: Any, module: nn.Module) -> Any:
        watched, settings, name = self._watched, self._settings, method._tensor_name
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
