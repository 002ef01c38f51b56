"""Puts the modules of a pipeline's stages, which different ranks saved, together as one model."""

from typing import Any

from guard_agents.loading.findings import some


def layout_of(tree: dict[str, Any]) -> dict[str, Any]:
    """What `Topology.describe` said on the rank that saved this tree."""
    return tree.get("run", {}).get("layout", {})  # type: ignore[no-any-return]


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
