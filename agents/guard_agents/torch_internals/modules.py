"""A module's own tables. The public iterators are slower, and pass over entries that are None."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def pruned_name(method: prune.BasePruningMethod) -> str:
    return method._tensor_name


def pruned_names(module: nn.Module) -> list[str]:
    """The module's tensors that `torch.nn.utils.prune` has put a mask on."""
    hooks = module._forward_pre_hooks.values()
    return [pruned_name(hook) for hook in hooks if isinstance(hook, prune.BasePruningMethod)]


def empty_state_like(state: dict[str, Any]) -> dict[str, Any]:
    """A state dict with no entries but the modules' version numbers, which `load_state_dict` reads."""
    empty: Any = OrderedDict()
    empty._metadata = getattr(state, "_metadata", None)
    return empty  # type: ignore[no-any-return]


def forget_compiled_code() -> None:
    torch._dynamo.reset_code_caches()
