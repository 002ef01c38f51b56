"""The weights in a Hugging Face folder: one file, or shards and their index. A folder may hold several."""

import contextlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from guard.errors import CheckpointError
from guard_agents.checkpoints.storage import Folder
from guard_agents.comm.exchange import CheckpointUnreachable
from guard_agents.loading.findings import error, warning
from guard_agents.loading.formats.files import parsing, read_file
from guard_agents.loading.formats.source import LazyTensor, OpenCheckpoint, all_of

_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_SINGLE = re.compile(rf"(?P<stem>{'|'.join(_STEMS)})\.(safetensors|bin)")
_INDEX = re.compile(r"(?P<stem>.+)\.(safetensors|bin)\.index(?P<variant>\.\w+)?\.json")
_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.(?P<suffix>safetensors|bin)")
_SAME_SAVE_SECONDS = 2
"""Files that are closer in time were copied or saved together, so their order says nothing."""


@dataclass
class WeightFiles:
    """One way in which a folder holds a model's weights."""

    name: str
    """The file that stands for all: the only one, the index, or a shard if there is no index."""
    stem: str
    shards: list[str] = field(default_factory=list)
    """Only those without an index."""

    @property
    def model(self) -> str:
        """The same for all that are saves of one model. A variant, such as `fp16`, is another model."""
        return self.stem.removeprefix("pytorch_")

    def __str__(self) -> str:
        if is_index(self.name):
            return f"{self.name} with its shards"
        return f"{self.name} with its fellow shards" if self.shards else self.name


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def holds_weights(names: Collection[str]) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_SINGLE, _INDEX, _SHARD) for name in names)


def find_weights(folder: Folder, names: list[str]) -> dict[str, list[WeightFiles]]:
    """By model, in the order in which transformers prefers them: safetensors first, then a single file."""
    found, indexed = [], set[str]()
    for name in sorted(names, key=lambda name: (".safetensors" not in name, len(name))):
        if match := _SINGLE.fullmatch(name) or _INDEX.fullmatch(name):
            found.append(WeightFiles(name, match["stem"] + (match.groupdict().get("variant") or "")))
        if is_index(name):
            with contextlib.suppress(CheckpointError):  # it is read again, if it matters
                indexed.update(_weight_map(folder, name).values())
    for shard in filter(None, map(_SHARD.fullmatch, names)):
        if shard.string not in indexed:
            numbers = range(1, int(shard["count"]) + 1)
            shards = [f"{shard['stem']}-{n:05d}-of-{shard['count']}.{shard['suffix']}" for n in numbers]
            found.append(WeightFiles(shard.string, shard["stem"], shards))
            indexed.update(shards)
    by_model: dict[str, list[WeightFiles]] = {}
    for files in found:
        by_model.setdefault(files.model, []).append(files)
    return by_model


def read_newest(folder: Folder, saves: list[WeightFiles], open_files: contextlib.ExitStack) -> OpenCheckpoint:
    """Of several saves of one model. Those that differ from it are named in its findings."""
    if len(saves) == 1:
        return read_weights(folder, saves[0], open_files)
    times = {files.name: (folder / files.name).modified() for files in saves}

    def is_newer(files: WeightFiles, other: WeightFiles) -> bool:
        return times[files.name] > times[other.name] + _SAME_SAVE_SECONDS

    newest_first = sorted(saves, key=lambda files: any(is_newer(other, files) for other in saves))
    opened = {files.name: _attempt(folder, files, open_files) for files in saves}
    chosen = next(
        (files for files in newest_first if isinstance(opened[files.name], OpenCheckpoint)), saves[0]
    )
    source = opened[chosen.name]
    if isinstance(source, CheckpointError):
        raise source
    for rival in saves:
        other = opened[rival.name]
        if isinstance(other, CheckpointError):
            is_passed_over = newest_first.index(rival) < newest_first.index(chosen)
            finding, code = (error, "incomplete") if is_passed_over else (warning, "stale_weights")
            source.findings.append(
                finding(code, f"it holds {rival}, which cannot be read: {other}. Took {chosen} instead")
            )
        elif rival is not chosen and not same_weights(source.tree, other.tree):
            reason = (
                "which is newer"
                if is_newer(chosen, rival)
                else "though their times do not tell which is newer"
            )
            trap = "; `from_pretrained` would take the other" if rival is saves[0] else ""
            source.findings.append(
                warning(
                    "stale_weights",
                    f"it holds {chosen} and also {rival}, whose weights differ, so one is stale. "
                    f"Took the first, {reason}{trap}. Delete one, or name the file that you mean",
                )
            )
    return source


def read_weights(folder: Folder, files: WeightFiles, open_files: contextlib.ExitStack) -> OpenCheckpoint:
    """Its tree is the state dict."""
    weight_map = _weight_map(folder, files.name) if is_index(files.name) else {}
    names = sorted(set(weight_map.values())) if is_index(files.name) else files.shards or [files.name]
    if missing := sorted(set(names).difference(folder.names())):
        raise CheckpointError(
            f"{len(missing)} of its {len(names)} shards are missing: {', '.join(missing[:5])}"
        )
    shards = {name: read_file(folder, name, open_files) for name in names}
    weights: dict[str, Any] = {}
    for name, shard in shards.items():
        if not isinstance(shard.tree, dict):
            return shard
        weights |= {key: value for key, value in shard.tree.items() if weight_map.get(key, name) == name}
    if lost := [key for key in weight_map if key not in weights]:
        raise CheckpointError(f"{lost[0]} is missing from {weight_map[lost[0]]}, where the index puts it")
    return OpenCheckpoint("Hugging Face", weights, all_of(shards.values()))


def _weight_map(folder: Folder, index: str) -> dict[str, str]:
    with parsing(index):
        return {key: str(name) for key, name in json.loads(folder.read(index))["weight_map"].items()}


def _attempt(
    folder: Folder, files: WeightFiles, open_files: contextlib.ExitStack
) -> OpenCheckpoint | CheckpointError:
    try:
        return read_weights(folder, files, open_files)
    except CheckpointUnreachable:
        raise
    except CheckpointError as problem:
        return problem


def same_weights(ours: Any, theirs: Any) -> bool:
    """As when a repository offers two formats. One of them may leave out tied weights and old buffers."""
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return False
    pairs = [(ours[key], theirs[key]) for key in ours if key in theirs and isinstance(ours[key], LazyTensor)]
    try:
        return bool(pairs) and all(
            isinstance(right, LazyTensor) and _same_values(left, right)
            for left, right in sorted(pairs, key=lambda pair: pair[0].nbytes)
        )
    except CheckpointUnreachable:
        raise
    except CheckpointError:
        return False


def _same_values(left: LazyTensor, right: LazyTensor) -> bool:
    """In the lower of their precisions."""
    if left.shape != right.shape:
        return False
    dtype = min(left.dtype, right.dtype, key=lambda each: each.itemsize)
    return torch.equal(
        *(each.read().to(dtype).contiguous().view(-1).view(torch.uint8) for each in (left, right))
    )
