"""Gives a checkpoint's models back their plain form, where a layout has cut or flattened them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from guard_agents.loading.findings import some


def layout_of(tree: dict[str, Any]) -> dict[str, Any]:
    """What `Topology.describe` said on the rank that saved this tree."""
    return tree.get("run", {}).get("layout", {})  # type: ignore[no-any-return]


def unflatten(tree: dict[str, Any]) -> None:
    """ZeRO-3 shards each parameter as a vector."""
    shaped = {}
    for path, shape in layout_of(tree).get("flattened", {}).items():
        name, _, key = path.partition("/")
        flat = tree["models"][name][key]
        if id(flat) not in shaped:  # tied weights stay one object
            shaped[id(flat)] = replace(flat, shape=tuple(shape), read=partial(_reshaped, flat.read, shape))
        tree["models"][name][key] = shaped[id(flat)]


def _reshaped(read: Callable[[], torch.Tensor], shape: list[int]) -> torch.Tensor:
    return read().reshape(shape)


def joined_models(trees: dict[int, dict[str, Any]]) -> tuple[dict[str, Any] | None, list[str]]:
    """The models of these ranks' trees, and warnings. None unless they are known to be a pipeline's.

    Stages that give the same name to different tensors cannot be joined, and become one part each.
    """
    parts, held, clashes = {}, dict[str, Any](), []
    for rank, tree in trees.items():
        for name, _, key in (each.partition("/") for each in layout_of(tree).get("stage_keys", ())):
            if key in tree["models"].get(name, ()) and rank in layout_of(tree)["stage_ranks"]:
                state = parts[rank, name] = tree["models"][name]
                clashes += [key] if held.setdefault(key, state[key]) is not state[key] else []
    if not parts:
        return None, []
    names = {name for _, name in parts}
    rest = {
        name: each for tree in trees.values() for name, each in tree["models"].items() if name not in names
    }
    if clashes:
        warning = f"several pipeline stages have a tensor named {some(clashes)}, so each is a part of its own"
        return rest | {f"rank{rank}_{name}": state for (rank, name), state in parts.items()}, [warning]
    return rest | {
        min(names): {key: each for part in parts.values() for key, each in part.items()} | held
    }, []
