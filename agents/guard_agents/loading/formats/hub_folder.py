"""What `save_pretrained`, the Trainer and Accelerate leave in a folder."""

import contextlib
import json
import re
from typing import Any

from guard.errors import CheckpointError
from guard_agents.checkpoints.storage import Folder
from guard_agents.loading.findings import error, warning
from guard_agents.loading.formats.dcp_folder import read_dcp_folder
from guard_agents.loading.formats.deepspeed_folder import (
    holds_deepspeed_checkpoint,
    latest_tag,
    read_deepspeed_folder,
)
from guard_agents.loading.formats.files import parsing, read_file, read_file_by_ranges
from guard_agents.loading.formats.hub_weights import (
    WeightFiles,
    find_weights,
    holds_weights,
    read_newest,
    read_weights,
    same_weights,
)
from guard_agents.loading.formats.source import Adapter, OpenCheckpoint, all_of

_ADAPTER, _ADAPTER_CONFIG = "adapter_model", "adapter_config.json"
_ONE_SAVE_SECONDS = 600
_TRAINER_STATE = "trainer_state.json"
_FSDP_MODEL = re.compile(r"pytorch_model_fsdp(_(?P<index>\d+))?(?P<rank>_rank\d+)?(?P<file>\.bin)?")
_FURTHER_MODEL = re.compile(r"(pytorch_)?model_(?P<index>\d+)(?P<rank>)(?P<file>\.safetensors|\.bin)")
_OPTIMIZER = re.compile(r"optimizer(_(?P<index>\d+))?(?P<rank>_rank\d+)?(?P<file>\.bin|(?<=r)\.pt)?")
_LORA_FACTOR = re.compile(r"(?P<layer>.+)\.lora_(?P<side>[AB])\.weight")
_SIDE_FILES = re.compile(r"(scheduler|scaler|rng_state)(_\d+)?\.(pth?|bin)")


def holds_hub_model(folder: Folder, names: list[str]) -> bool:
    if holds_weights(names) or _ADAPTER_CONFIG in names or any(map(_FSDP_MODEL.fullmatch, names)):
        return True
    if _TRAINER_STATE in names:  # or the folder of all checkpoints, after `Trainer.save_state`
        is_one = any(_OPTIMIZER.fullmatch(name) or _SIDE_FILES.fullmatch(name) for name in names)
        return is_one or bool(_deepspeed_tags(folder, names) or _adapter_folders(folder, names))
    if latest_tag(folder, names) is None:
        return "README.md" in names and bool(_adapter_folders(folder, names))  # none is called `default`
    tags = _deepspeed_tags(folder, names)
    return len(tags) == 1 or (not tags and "zero_to_fp32.py" in names)


def read_hub_folder(
    folder: Folder, open_files: contextlib.ExitStack, index: str | None = None
) -> OpenCheckpoint:
    """`index` chooses the weights."""
    return _Reader(folder, open_files).read(index)


class _Reader:
    def __init__(self, folder: Folder, open_files: contextlib.ExitStack) -> None:
        self._folder, self._names, self._open_files = folder, folder.names(), open_files
        self._weights_file: str | None = None
        self._parts: list[OpenCheckpoint] = []
        self._result = OpenCheckpoint("Hugging Face", {}, all_of(self._parts), ordered=False)

    def read(self, index: str | None) -> OpenCheckpoint:
        folder, result = self._folder, self._result
        found = find_weights(folder, self._names)
        adapter_files = found.pop(_ADAPTER, [])
        if index is not None:
            self._add(
                "model", self._keep(read_weights(folder, WeightFiles(index, ""), self._open_files)).tree
            )
        elif found:
            saves = next(iter(found.values()))
            self._weights_file = saves[0].name
            self._add("model", self._keep(read_newest(folder, saves, self._open_files)).tree)
        self._read_adapters(adapter_files)
        self._read_accelerate_files()
        self._read_deepspeed()
        if not any(key.startswith("model") for key in result.tree) and result.obstacle is None:
            raise CheckpointError("it is incomplete: the model's weights are missing")
        return result

    def _keep(self, part: OpenCheckpoint) -> OpenCheckpoint:
        self._parts.append(part)
        self._result.findings += part.findings
        return part

    def _add(self, key: str, tree: Any, alias: str = "") -> None:
        """The first to come is loaded. Whatever else holds the same is only checked, under its alias."""
        if key in self._result.tree or key.startswith("optimizer_"):  # a further one could fit by chance
            self._result.copies[alias] = tree
        else:
            self._result.tree[key] = tree

    def _read_adapters(self, own_files: list[WeightFiles]) -> None:
        """PEFT saves the adapter called `default` in the folder itself, and each other one in a subfolder."""
        result, has_model = self._result, "model" in self._result.tree
        if own_files or (_ADAPTER_CONFIG in self._names and not has_model):
            result.adapters.append(self._adapter(self._folder, own_files))
        if has_model and not own_files:
            return
        for place in _adapter_folders(self._folder, self._names):
            result.adapters.append(self._adapter(place, find_weights(place, place.names()).get(_ADAPTER, [])))
        for adapter in result.adapters:
            self._add("model", adapter.weights, f"adapter {adapter.folder}")
        if result.adapters and not has_model:
            result.format = "PEFT adapter"

    def _adapter(self, place: Folder, files: list[WeightFiles]) -> Adapter:
        if not files:
            raise CheckpointError(f"it is incomplete: {_ADAPTER}.safetensors is missing from {place.name}")
        config = {}
        if _ADAPTER_CONFIG in place.names():
            with parsing(_ADAPTER_CONFIG):
                config = dict(json.loads(place.read(_ADAPTER_CONFIG)))
        else:
            self._result.findings.append(
                warning("no_config", f"{_ADAPTER_CONFIG} is missing, so the adapter's scale is not known")
            )
        weights = self._keep(read_newest(place, files, self._open_files)).tree
        for key in weights:  # PEFT would load half of a layer without complaint
            if factor := _LORA_FACTOR.fullmatch(key):
                other = f"{factor['layer']}.lora_{'B' if factor['side'] == 'A' else 'A'}.weight"
                if other not in weights:
                    raise CheckpointError(f"it is incomplete: {other} is missing from {place.name}")
        return Adapter(place.name, place is not self._folder, config, weights)

    def _read_accelerate_files(self) -> None:
        is_accelerates = any(name.startswith("random_states_") for name in self._names)
        models = [_FSDP_MODEL, _FURTHER_MODEL] if is_accelerates else [_FSDP_MODEL]
        for name in self._names:
            if _SIDE_FILES.fullmatch(name):
                self._keep(read_file_by_ranges(self._folder, name))
            for kind, pattern in (*(("model", each) for each in models), ("optimizer", _OPTIMIZER)):
                if (match := pattern.fullmatch(name)) and (match["file"] or match["index"]):
                    self._read_state(kind, match)

    def _read_state(self, kind: str, match: re.Match[str]) -> None:
        name, key = match.string, f"{kind}_{match['index']}" if int(match["index"] or 0) else kind
        if match["rank"]:
            self._keep(read_file_by_ranges(self._folder, name))
            if kind == "model" and key not in self._result.tree:
                self._result.obstacle = (
                    f"each rank saved its own part, as {name}, which only FSDP can put together: "
                    "save with SHARDED_STATE_DICT or FULL_STATE_DICT"
                )
        elif match["file"]:
            tree = self._keep(read_file(self._folder, name, self._open_files)).tree
            self._compare(key, tree, name)
            self._add(key, tree, name)
        else:
            try:
                tree = self._keep(read_dcp_folder(self._folder / name)).tree
            except CheckpointError as problem:
                raise type(problem)(f"{name}: {problem}") from problem.__cause__
            self._compare(key, tree.get(kind, tree), name)
            self._add(key, tree.get(kind, tree), name)

    def _compare(self, key: str, tree: Any, name: str) -> None:
        """A trainer saves the weights twice. Comparing costs a read, so it is done only if times differ."""
        if key != "model" or self._weights_file is None:
            return
        ours, theirs = ((self._folder / each).modified() for each in (self._weights_file, name))
        if abs(ours - theirs) > _ONE_SAVE_SECONDS and not same_weights(self._result.tree[key], tree):
            newer = self._weights_file if ours > theirs else name
            self._result.findings.append(
                warning(
                    "stale_weights",
                    f"it holds {self._weights_file} and also {name}, whose weights differ. "
                    f"Took the first; {newer} is the newer",
                )
            )

    def _read_deepspeed(self) -> None:
        result, tag = self._result, latest_tag(self._folder, self._names)
        if tag is None and _TRAINER_STATE not in self._names:
            return
        tags = _deepspeed_tags(self._folder, self._names)
        if "model" in result.tree and _TRAINER_STATE not in self._names and len(tags) != 1:
            return  # a finished model, beside the checkpoints of its run or what is left of them
        if tag is not None and tag not in tags:
            problem = f"its file `latest` names {tag!r:.100}, whose files are missing"
            if "model" not in result.tree:
                raise CheckpointError(problem)
            result.findings.append(error("incomplete", problem))
            return
        if not tags:
            return
        tag = tag or tags[-1]
        part = self._keep(read_deepspeed_folder(self._folder / tag))
        if "model" not in result.tree:
            result.format, result.obstacle = part.format, part.obstacle
            result.may_lack_frozen, result.ordered = part.may_lack_frozen, part.ordered
        result.copies |= part.copies
        for key, tree in part.tree.items():
            self._compare(key, tree, tag)
            self._add(key, tree, f"{tag}.{key}")


def _subfolders(folder: Folder, names: list[str]) -> dict[str, list[str]]:
    """With what each holds. Asking about every file would be slow on an object store."""
    possible = (name for name in names if not re.search(r"\.(pth?|bin|json|safetensors|pkl|py|md)$", name))
    return {name: (folder / name).names() for name in possible if (folder / name).kind() == "directory"}


def _deepspeed_tags(folder: Folder, names: list[str]) -> list[str]:
    return [name for name, held in _subfolders(folder, names).items() if holds_deepspeed_checkpoint(held)]


def _adapter_folders(folder: Folder, names: list[str]) -> list[Folder]:
    """A subfolder with a model card or a trainer's state is a save of its own."""
    return [
        folder / name
        for name, held in _subfolders(folder, names).items()
        if _ADAPTER_CONFIG in held
        and not {"README.md", _TRAINER_STATE}.intersection(held)
        and not name.startswith("checkpoint-")
    ]
