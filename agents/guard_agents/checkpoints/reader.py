"""Reads one of our checkpoints. No byte is used before its checksum has been verified."""

import contextlib
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from guard.errors import CheckpointError
from guard_agents.checkpoints.finiteness import count_non_finite
from guard_agents.checkpoints.manifest import (
    MANIFEST,
    Chunk,
    Extent,
    Manifest,
    NewerFormat,
    Region,
    read_sealed,
)
from guard_agents.checkpoints.regions import assemble
from guard_agents.checkpoints.scalars import torch_constant
from guard_agents.checkpoints.storage import Folder, MissingFile
from guard_agents.checkpoints.values import Decoder, TreePath
from guard_agents.comm.exchange import CheckpointUnreachable
from guard_agents.tensors.shards import Shard


class Undecodable(CheckpointError):
    """The bytes are as they were written, but this process cannot make values of them."""


@contextlib.contextmanager
def only_proven_damage(folder: Folder) -> Iterator[None]:
    """Turns each error that does not prove the checkpoint unfit into CheckpointUnreachable."""
    try:
        yield
    except MissingFile as error:
        names = folder.names()
        if names and error.name not in names:
            raise
        raise CheckpointUnreachable(f"cannot find {folder / error.name}") from error  # as with a lost mount
    except (Undecodable, NewerFormat) as error:
        raise CheckpointUnreachable(str(error)) from error


class CheckpointReader:
    """Gives the tensors and trees of one checkpoint, in any sharding."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = read_sealed(folder, MANIFEST, Manifest)
        self._verified: set[Extent] = set()
        self._sizes = self.manifest.file_sizes()
        self._complete_files: set[str] = set()

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Check the bytes and the finiteness of this rank's share of the files, as far as not yet read."""
        share = self._share(rank, world_size)
        for key, tensor in self.manifest.tensors.items():
            for chunk in tensor.chunks:
                if (
                    tensor.must_be_finite
                    and chunk.extent.file in share
                    and chunk.extent not in self._verified
                ):
                    found = count_non_finite(self._load(key, chunk))
                    if not found.could_be_mask:
                        raise CheckpointError(f"{key} is not finite: it holds {found}")
        self.verify_unread(rank, world_size)

    def verify_unread(self, rank: int = 0, world_size: int = 1) -> None:
        share = self._share(rank, world_size)
        for extent in self.manifest.extents():
            if extent.file in share and extent not in self._verified:
                self._read(extent)

    def tensor(self, key: str, region: Region | None = None) -> torch.Tensor:
        """A stored tensor or a part of it, whichever way it was sharded."""
        stored = self.manifest.tensors[key]
        chunks = {chunk.region: chunk for chunk in stored.chunks}
        return assemble(
            key,
            region or Region.whole(stored.shape),
            torch_constant(stored.dtype, torch.dtype),
            chunks,
            lambda part: self._load(key, chunks[part]),
        )

    def decode(
        self,
        rank: int,
        like: Any,
        fetch: Callable[[str, Region | None, TreePath, Any], Any],
        realize: Callable[[Any], Any] | None = None,
    ) -> Any:
        """A rank's tree. `fetch` gets each tensor's key, saved shard, path and live value."""
        extent = self.manifest.trees[rank if rank < len(self.manifest.trees) else 0]
        content = self._read(extent)
        try:
            document = json.loads(content)

            def fetch_by_index(index: int, path: TreePath, live: Any) -> Any:
                reference = document["tensors"][index]
                return fetch(
                    reference["key"], reference["region"] and Region(**reference["region"]), path, live
                )

            return Decoder(fetch_by_index, realize).decode(document["tree"], like)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise Undecodable(f"{extent.file} is malformed: {error!r}") from error

    def tree(self, like: Any, rank: int = 0, world_size: int = 1) -> Any:
        """What `rank` saved, with its tensors sharded as those of `like` are."""
        parameters = _parameters(like)
        resized = world_size != len(self.manifest.trees)
        loaded: dict[tuple[str, Region | None], torch.Tensor | Shard] = {}

        def fetch(key: str, saved: Region | None, path: TreePath, live: Any) -> torch.Tensor | Shard:
            shape = self.manifest.tensors[key].shape
            models = (live, parameters.get(_parameter_of(path)))
            region = _wanted(shape, models, None if resized else saved)
            if (key, region) not in loaded:  # tied weights come back as one object
                values = self.tensor(key, region)
                loaded[key, region] = values if region is None else Shard(values, region.offset, shape)
            return loaded[key, region]

        return self.decode(rank, like, fetch)

    def _share(self, rank: int, world_size: int) -> set[str]:
        data_files_together = sorted(self._sizes, key=lambda name: (name.rpartition(".")[2], len(name), name))
        return set(data_files_together[rank::world_size])

    def _load(self, key: str, chunk: Chunk) -> torch.Tensor:
        content = self._read(chunk.extent)
        tensor = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True, mmap=False)
        if not isinstance(tensor, torch.Tensor) or tuple(tensor.shape) != chunk.region.shape:
            raise CheckpointError(f"{key} is not what the manifest describes")
        return tensor

    def _read(self, extent: Extent) -> bytes:
        if extent.file not in self._complete_files:
            size, expected = self.folder.size(extent.file), self._sizes[extent.file]
            if size != expected:
                problem = "truncated" if size < expected else "damaged"
                raise CheckpointError(f"{extent.file} is {problem}: it has {size} bytes, not {expected}")
            self._complete_files.add(extent.file)
        content = extent.read(self.folder)
        self._verified.add(extent)
        return content


def _parameters(like: Any) -> dict[str | None, Any]:
    models = like.get("models", {}) if isinstance(like, Mapping) else {}
    return {f"{name}/{key}": value for name, state in models.items() for key, value in state.items()}


def _parameter_of(path: TreePath) -> str | None:
    match path:
        case ("optimizers", _, "state", str(name), *_) | ("masks" | "masters", str(name)):
            return name
    return None


def _wanted(shape: tuple[int, ...], models: Iterable[Any], otherwise: Region | None) -> Region | None:
    """The region that the first live tensor of this shape holds; None for a plain tensor."""
    for live in models:
        if isinstance(live, Shard) and tuple(live.full_shape) == shape:
            return Region(offset=live.offset, shape=tuple(live.values.shape))
        if isinstance(live, torch.Tensor) and not torch.nn.parameter.is_lazy(live) and live.shape == shape:
            return None
    return otherwise
