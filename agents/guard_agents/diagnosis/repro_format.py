"""The content of a reproduction's files. `torch.load` reads them with `weights_only`, so no code runs."""

import copy
import io
import json
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from guard.errors import UsageError
from guard.records import Incident, Overrides, Record, Settings
from guard.records.directives import Remedy
from guard.runs.run_folder import RunFolder
from guard_agents.checkpoints.values import ABSENT, Decoder, Encoder, TreePath
from guard_agents.tensors.rng import RngState
from guard_agents.tensors.shards import Shard, local

REPRO_VERSION = 2


class Header(Record):
    """What all ranks knew of the failed step."""

    incident: Incident
    overrides: Overrides
    """Before the fault was answered."""
    world_size: int = 1
    script_name: str | None = None
    """What the script itself calls the run."""
    config: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """The launcher's keys that change what a step computes."""
    limits: tuple[float, ...] | None = None
    """For a gradient spike, the norms that count as one."""
    lands: bool = False
    """The fault shows only if the update is made."""
    is_sharded: bool = False
    """The ranks held different weights, so each has a file of them."""


class Packer:
    """Takes values apart into JSON and copies of their tensors on the host."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.is_whole = True
        """Whether all that was packed last could be stored."""

    def pack(self, value: Any) -> dict[str, Any]:
        tensors: list[torch.Tensor] = []

        def place(leaf: torch.Tensor | Shard, _: TreePath) -> list[Any]:
            tensor = leaf.values if isinstance(leaf, Shard) else leaf
            tensors.append(self._copy(tensor))
            region = [leaf.offset, leaf.full_shape] if isinstance(leaf, Shard) else None
            return [len(tensors) - 1, tensor.is_cpu, tensor.requires_grad, region]

        encoder = Encoder(place)
        structure = json.dumps(encoder.encode(value))
        self.is_whole = not encoder.left_out
        return {"structure": structure, "tensors": tensors}

    def plain(self, value: Any) -> Any:
        """As tensors, lists and dicts, for a reader that has only torch."""
        if isinstance(value, torch.Tensor):
            return self._copy(value)
        if isinstance(value, Mapping):
            return {str(key): self.plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(item) for item in value]
        if type(value) in (int, float, bool, str, type(None)):
            return value
        return self.plain(value.tolist()) if hasattr(value, "tolist") else f"<{type(value).__name__}>"

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._copies:  # a view would bring the whole dataset along
            self._copies[id(tensor)] = tensor, local(tensor).detach().to("cpu", copy=True)
        return self._copies[id(tensor)][1]


def unpack(packed: dict[str, Any], like: Any = ABSENT, device: torch.device | None = None) -> Any:
    """With a `device`, the tensors are as they were: on it or on the host, and with their `requires_grad`."""

    def fetch(content: list[Any], *_: Any) -> torch.Tensor | Shard:
        place, is_cpu, requires_grad, region = content
        tensor: torch.Tensor = packed["tensors"][place]
        if device is not None:
            tensor = tensor.to("cpu" if is_cpu else device).requires_grad_(requires_grad)
        return Shard(tensor, *map(tuple, region)) if region else tensor

    return Decoder(fetch).decode(json.loads(packed["structure"]), like)


def with_dicts(value: Any) -> Any:
    """Each mapping that is no dict, such as a tokenizer's output, as a dict."""
    if type(value) in (list, tuple):
        return type(value)(map(with_dicts, value))
    if type(value) is dict or (isinstance(value, MutableMapping) and not isinstance(value, dict)):
        return {key: with_dicts(item) for key, item in value.items()}
    return value


def with_types_of(like: Any, value: Any) -> Any:
    """Undoes `with_dicts`, by the example of another batch."""
    if type(value) in (list, tuple) and type(like) in (list, tuple) and like:
        return type(like)(with_types_of(like[min(at, len(like) - 1)], item) for at, item in enumerate(value))
    if type(value) is not dict or not isinstance(like, MutableMapping):
        return value
    items = {key: with_types_of(like.get(key), item) for key, item in value.items()}
    twin = copy.copy(like)
    twin.clear()
    twin.update(items)
    return twin


def to_bytes(content: dict[str, Any]) -> bytes:
    torch.save({"version": REPRO_VERSION, **content}, file := io.BytesIO())
    return file.getvalue()


def read(folder: RunFolder, name: str) -> dict[str, Any] | None:
    """A file of any version in today's form, with a `Header` if it has one. None if it is not there."""
    if (stored := folder.read_file(name)) is None:
        return None
    content = _loaded(stored, f"{folder.url}/{name}")
    try:
        if (version := content["version"]) == 1:
            return _from_version_1(content)
        if version == REPRO_VERSION:
            header = content.get("header")
            return {**content, "header": header and Header.model_validate_json(header)}
    except (KeyError, TypeError, ValueError) as error:  # an entry is missing, or is not what it should be
        raise UsageError(f"{folder.url}/{name} is damaged ({type(error).__name__})") from None
    raise UsageError(f"{folder.url}/{name} has version {version}: upgrade training-guard")


def _loaded(stored: bytes, url: str) -> dict[str, Any]:
    try:
        content = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises all kinds for a file that is not what it wrote
        raise UsageError(f"{url} is damaged ({type(error).__name__})") from None
    if not isinstance(content, dict):
        raise UsageError(f"{url} is damaged (it holds a {type(content).__name__})")
    return content


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """It has the batch as lists and dicts, the generators and the settings."""
    incident, settings = Incident(**content["incident"]), Settings(**content["settings"])
    remedy = Remedy(kind=incident.kind, actions=(), seen_at=0, onset=0, from_step=0, settings=settings)
    overrides = Overrides(remedies=() if settings == Settings() else (remedy,))
    header = Header(incident=incident, overrides=overrides, lands=incident.phase == "optimizer")
    step = {"rng": tuple(RngState(**content["rng"]))}
    data = None if content["batch"] is None else Packer().pack(content["batch"])
    return {"header": header, "step": Packer().pack(step), "data": data}
