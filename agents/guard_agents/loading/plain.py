"""A checkpoint's weights under the keys that the plain model would have, when there is no model to ask."""

from collections.abc import Mapping
from typing import Any

from guard.errors import CheckpointError
from guard_agents.loading.contents import CheckpointContents, preferred
from guard_agents.loading.findings import some
from guard_agents.loading.selection import is_called
from guard_agents.loading.weight_forms import Weight, fold
from guard_agents.torch_internals.state_dicts import WRAPPER_PARTS


def main_model(contents: CheckpointContents, part: str | None = None) -> tuple[str, dict[str, Any]]:
    parts = contents.models | contents.extras
    names = [name for name in parts if is_called(name, part)] if part else list(contents.models)
    if not names:
        held = some(list(contents.models), 8) or "no model weights"
        raise CheckpointError(f"it holds {held}" + (f", and no part {part!r}" if part else ""))
    name = preferred(names, "are all models")
    return name, parts[name]


def plain_weights(state: Mapping[str, Any], *, already_unwrapped: bool = False) -> dict[str, Weight]:
    """A wrapper has nothing but its one child. So a `module` that has siblings is a real name, and stays."""
    weights = fold(state)
    if already_unwrapped:
        return weights
    children: dict[tuple[str, ...], set[str]] = {}
    for key in weights:
        parts = tuple(key.split("."))
        for depth, part in enumerate(parts):
            children.setdefault(parts[:depth], set()).add(part)

    def unwrapped(key: str) -> str:
        *modules, leaf = key.split(".")
        wraps = (
            part in WRAPPER_PARTS and len(children[tuple(modules[:depth])]) == 1
            for depth, part in enumerate(modules)
        )
        return ".".join([*(part for part, skip in zip(modules, wraps, strict=True) if not skip), leaf])

    return {unwrapped(key): weight for key, weight in weights.items()}
