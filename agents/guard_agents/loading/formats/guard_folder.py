"""Our own checkpoints, seen as any other."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist

from guard.errors import CheckpointError
from guard.records import CheckpointState
from guard_agents.checkpoints.catalog import read_state
from guard_agents.checkpoints.index import StoredTensor
from guard_agents.checkpoints.manifest import MANIFEST, STATE
from guard_agents.checkpoints.reader import CheckpointReader
from guard_agents.checkpoints.scalars import torch_constant
from guard_agents.checkpoints.storage import Folder
from guard_agents.loading.formats.source import LazyTensor, OpenCheckpoint, realize
from guard_agents.loading.formats.spread_models import joined_models, layout_of, unflatten


class Rejected(CheckpointError):
    """The run that wrote the checkpoint found it unfit."""


def holds_guard_checkpoint(names: Collection[str]) -> bool:
    return "rank-0.json" in names or {MANIFEST, STATE} <= set(names)


def read_guard_folder(folder: Folder) -> OpenCheckpoint:
    if MANIFEST not in folder.names():
        raise CheckpointError(f"it is incomplete: {MANIFEST}, which is written last, is missing")
    reader = CheckpointReader(folder)
    record = read_state(folder)
    if record is not None and record.state is CheckpointState.REJECTED:
        raise Rejected(f"its run rejected it: {record.reason or 'no reason was recorded'}")

    @functools.cache
    def lazy(stored: StoredTensor) -> LazyTensor:
        def stream() -> Iterator[torch.Tensor]:
            return map(reader.load, stored.chunks)

        dtype = torch_constant(stored.dtype, torch.dtype)
        excused = stored.name.startswith("models.") and not stored.must_be_finite
        return LazyTensor(dtype, stored.shape, lambda: reader.tensor(stored), stream, excused)

    same_world = (
        dist.is_available() and dist.is_initialized() and dist.get_world_size() == reader.manifest.world_size
    )

    @functools.cache
    def tree_of(rank: int) -> Any:
        return reader.decode(rank, None, lambda chunk, *_: lazy(reader.index.whole(chunk)), realize)

    first = dist.get_rank() if same_world else 0
    others = reader.manifest.stages if len(reader.manifest.stages) > 1 else ()
    trees = {rank: tree_of(rank) for rank in [first, *layout_of(tree_of(first)).get("stage_ranks", others)]}
    for each in trees.values():
        unflatten(each)
    stages, (models, warnings) = list(trees.values()), joined_models(trees)
    masks = {name: mask for stage in reversed(stages) for name, mask in stage.pop("masks", {}).items()}
    for stage in stages:
        for section in ("masters", "run"):
            stage.pop(section, None)
    tree = functools.reduce(_with_stage, stages)
    tree = tree if models is None else {**tree, "models": models}
    source = OpenCheckpoint("training-guard", tree, reader.verify, unwrapped=True, warnings=warnings)
    source.stages = [] if tree is stages[0] else stages
    for name, mask in masks.items():
        for model in tree["models"]:
            if name.startswith(f"{model}/"):
                source.masks.setdefault(f"models.{model}", {})[name.removeprefix(f"{model}/")] = mask
    own = sorted(key for key in reader.index.tensors if key.startswith("models.") and "@" in key)
    if own and not (same_world or warnings):
        example = own[0].partition("@")[0]
        source.warnings.append(
            f"the ranks held different values of tensors such as {example}; these are rank 0's"
        )
    return source


def _with_stage(tree: dict[str, Any], stage: dict[str, Any]) -> dict[str, Any]:
    """With the tensors that only a later stage of a pipeline holds, and their optimizers' state."""
    models, optimizers = dict(tree.get("models", {})), dict(tree.get("optimizers", {}))
    if all(state.keys() <= models.get(name, {}).keys() for name, state in stage.get("models", {}).items()):
        return tree
    for name, state in stage["models"].items():
        models[name] = _first_of_each(models.get(name, {}), state)
    for name, later in stage.get("optimizers", {}).items():
        known = optimizers.get(name, {"state": {}, "param_groups": []})
        groups = [dict(group) for group in known["param_groups"]]
        taken = {key for group in groups for key in group["params"]}
        for group in later["param_groups"]:
            keys = [key for key in group["params"] if key not in taken]
            if twin := next((each for each in groups if _settings(each) == _settings(group)), None):
                twin["params"] = twin["params"] + keys
                twin.pop("param_names", None)
            else:
                groups.append({**group, "params": keys})
        optimizers[name] = {"state": _first_of_each(known["state"], later["state"]), "param_groups": groups}
    return {**tree, "models": models, "optimizers": optimizers}


def _first_of_each(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return first | {key: value for key, value in second.items() if key not in first}


def _settings(group: dict[str, Any]) -> str:
    return repr(realize({key: value for key, value in group.items() if key not in ("params", "param_names")}))
