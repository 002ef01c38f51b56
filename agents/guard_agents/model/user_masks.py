"""Understands the masks that the user made with `torch.nn.utils.prune`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune

from guard_agents.model.watched import Watched, child_key
from guard_agents.torch_internals.modules import own_parameters, pruned_names


class UserMask(NamedTuple):
    """A tensor that the user has pruned."""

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
        for name in pruned_names(module):
            yield UserMask(child_key(key, f"{name}_orig"), module, name)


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
        for name in list(own_parameters(module)):
            if all(was_saved(child_key(module_key, name + suffix)) for suffix in ("_orig", "_mask")):
                prune.identity(module, name)
