"""Hugging Face folders: one weights file, or shards and their index, and perhaps the Trainer's optimizer."""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any

from guard.errors import CheckpointError
from guard_agents.checkpoints.storage import Folder
from guard_agents.loading.formats.files import parsing, read_file
from guard_agents.loading.formats.source import OpenCheckpoint

_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_WEIGHTS = [f"{stem}.{suffix}" for suffix in ("safetensors", "bin") for stem in _STEMS]
_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")
_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.(?P<suffix>safetensors|bin)")
_OPTIMIZERS = ("optimizer.pt", "optimizer.bin")
_SIDE_FILES = re.compile(r"(scheduler|scaler|rng_state(_\d+)?)\.pth?")


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def holds_hub_model(names: Collection[str]) -> bool:
    return any(name in _WEIGHTS or is_index(name) or _SHARD.fullmatch(name) for name in names)


def read_hub_folder(
    folder: Folder, open_files: contextlib.ExitStack, index: str | None = None
) -> OpenCheckpoint:
    names = folder.names()
    files, weight_map = _weight_files(folder, names, index)
    if missing := [name for name in files if name not in names]:
        raise CheckpointError(
            f"{len(missing)} of its {len(files)} shards are missing: {', '.join(missing[:5])}"
        )
    shards = {name: read_file(folder, name, open_files) for name in files}
    weights: dict[str, Any] = {}
    for name, shard in shards.items():
        if not isinstance(shard.tree, dict):
            return shard
        weights |= {key: value for key, value in shard.tree.items() if weight_map.get(key, name) == name}
    if lost := [key for key in weight_map if key not in weights]:
        raise CheckpointError(f"{lost[0]} is missing from {weight_map[lost[0]]}, where the index puts it")
    tree: dict[str, Any] = {"model": weights}
    sources = list(shards.values())
    for name in names:
        if name in _OPTIMIZERS or _SIDE_FILES.fullmatch(name):
            sources.append(read_file(folder, name, open_files))
            if name in _OPTIMIZERS:
                tree["optimizer"] = sources[-1].tree

    def verify_rest() -> None:
        for source in sources:
            source.verify_rest()

    return OpenCheckpoint("Hugging Face", tree, verify_rest, ordered=False)


def _weight_files(folder: Folder, names: list[str], index: str | None) -> tuple[list[str], dict[str, str]]:
    """The files, and the file of each key if there is an index. As in transformers, safetensors wins."""
    choices = [name for name in names if name in _WEIGHTS or is_index(name)]
    chosen = index or min(choices, key=lambda name: (".safetensors" not in name, len(name)), default=None)
    if chosen is None:
        shard = next(filter(None, map(_SHARD.fullmatch, names)))
        numbers = range(1, int(shard["count"]) + 1)
        return [f"{shard['stem']}-{n:05d}-of-{shard['count']}.{shard['suffix']}" for n in numbers], {}
    if not is_index(chosen):
        return [chosen], {}
    with parsing(chosen):
        weight_map = {key: str(name) for key, name in json.loads(folder.read(chosen))["weight_map"].items()}
    return sorted(set(weight_map.values())), weight_map
