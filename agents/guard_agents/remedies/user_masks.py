"""Understands and repairs the masks that the user made with `torch.nn.utils.prune`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune

from guard.records import Settings
from guard_agents.remedies.masks import empty_channels, with_live_channels
from guard_agents.state.watched import Watched, child_key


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
        self._handles: list[Any] = []

    def install(self, settings: Settings) -> None:
        for found in list(user_masks(self._watched)):
            dense = self._watched.where(found.key) in settings.dense
            if dense or settings.live_channels:
                hook = torch.compiler.disable(lambda *_, found=found, dense=dense: _repair(found, dense))
                self._handles.append(found.module.register_forward_pre_hook(hook, prepend=True))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


@torch.no_grad()
def _repair(found: UserMask, dense: bool) -> None:
    if dense and not found.mask.all():
        found.mask.fill_(1)
    elif empty_channels(found.mask):
        found.mask.copy_(with_live_channels(found.mask, found.original))
