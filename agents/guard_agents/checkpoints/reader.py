"""Reads one of our checkpoints. No byte is used before its checksum has been verified."""

import contextlib
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from guard.errors import CheckpointError
from guard_agents.checkpoints.files import CheckpointFiles
from guard_agents.checkpoints.finiteness import count_non_finite
from guard_agents.checkpoints.flat_state import digests, plain
from guard_agents.checkpoints.index import Index, Reference, StoredTensor
from guard_agents.checkpoints.manifest import Chunk, NewerFormat, Region
from guard_agents.checkpoints.regions import assemble
from guard_agents.checkpoints.scalars import dtype_name, torch_constant
from guard_agents.checkpoints.storage import Folder, MissingFile
from guard_agents.checkpoints.values import Decoder, TreePath, is_dense
from guard_agents.comm.exchange import CheckpointUnreachable
from guard_agents.tensors.shards import Shard


class Undecodable(CheckpointError):
    """The bytes are as they were written, but this process cannot make values of them."""


class NotFinite(CheckpointError):
    """The bytes are as they were written, and hold NaN or inf."""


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
        self._files = CheckpointFiles(folder)
        self.index = Index(self._files)
        self.manifest = self.index.manifest
        self.replaced: list[str] = []
        """The damage to each frozen tensor that `tree` took from the live model."""

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Check the bytes and the finiteness of this rank's share of the files, as far as not yet read."""
        for share in self.index.shares(rank, world_size):
            self.verify_chunks(share.chunks)
        self.verify_unread(rank, world_size)

    def verify_chunks(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            if chunk.extent in self._files.verified:
                continue
            if not chunk.must_be_finite:
                self._files.read(chunk.extent)
            elif not (found := count_non_finite(self.load(chunk))).could_be_mask:
                raise NotFinite(f"{chunk.key} is not finite: it holds {found}")

    def verify_unread(self, rank: int = 0, world_size: int = 1) -> None:
        """But for frozen tensors, which the ranks that hold them can replace."""
        extents = [extent for share in self.index.shares(rank, world_size) for extent in share.extents()]
        if rank == 0 and self.manifest.dcp_metadata is not None:
            extents.append(self.manifest.dcp_metadata)
        for extent in extents:
            if extent not in self._files.verified and not extent.is_frozen:
                self._files.read(extent)

    def load(self, chunk: Chunk) -> torch.Tensor:
        content = self._files.read(chunk.extent)
        tensor = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True, mmap=False)
        if not isinstance(tensor, torch.Tensor) or tuple(tensor.shape) != chunk.region.shape:
            raise CheckpointError(f"{chunk.key} is not what the manifest describes")
        return tensor

    def tensor(self, stored: StoredTensor, region: Region | None = None) -> torch.Tensor:
        """A stored tensor or a part of it, whichever way it was sharded."""
        return assemble(
            stored.name,
            region or Region.whole(stored.shape),
            torch_constant(stored.dtype, torch.dtype),
            stored.by_region,
            lambda part: self.load(stored.by_region[part]),
        )

    def decode(
        self,
        rank: int,
        like: Any,
        fetch: Callable[[Chunk, Region | None, TreePath, Any], Any],
        realize: Callable[[Any], Any] | None = None,
    ) -> Any:
        """A rank's tree. `fetch` gets the chunk that the rank held, its shard, path and live value."""
        extent = self.index.share(rank if rank < self.manifest.world_size else 0).tree
        content = self._files.read(extent)
        try:
            document = json.loads(content)

            def fetch_by_index(index: int, path: TreePath, live: Any) -> Any:
                reference = Reference(**document["tensors"][index])
                return fetch(self.index.chunk(reference), reference.region, path, live)

            return Decoder(fetch_by_index, realize).decode(document["tree"], like)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise Undecodable(f"{extent.file} is malformed: {error!r}") from error

    def tree(self, like: Any, rank: int = 0, world_size: int = 1) -> Any:
        """What `rank` saved, with its tensors sharded as those of `like` are."""
        parameters = _parameters(like)
        resized = world_size != self.manifest.world_size
        loaded: dict[tuple[str, Region | None], torch.Tensor | Shard] = {}

        def fetch(chunk: Chunk, saved: Region | None, path: TreePath, live: Any) -> torch.Tensor | Shard:
            models = (live, parameters.get(_parameter_of(path)))
            region = _wanted(chunk.shape, models, None if resized else saved)
            if (chunk.id, region) not in loaded:  # tied weights come back as one object
                if chunk.region == (region or Region.whole(chunk.shape)):
                    values = self._load_or_take(chunk, live)
                else:
                    values = self.tensor(self.index.whole(chunk), region)
                loaded[chunk.id, region] = (
                    values if region is None else Shard(values, region.offset, chunk.shape)
                )
            return loaded[chunk.id, region]

        return self.decode(rank, like, fetch)

    def _load_or_take(self, chunk: Chunk, live: Any) -> torch.Tensor:
        """Older checkpoints share a damaged frozen tensor, but the script has usually loaded the same."""
        try:
            return self.load(chunk)
        except CheckpointUnreachable:
            raise
        except CheckpointError as damage:
            live = live.values if isinstance(live, Shard) else live
            if not (chunk.extent.is_frozen and is_dense(live)):
                raise
            values = plain(live).to("cpu", copy=True)
            found = dtype_name(values.dtype), tuple(values.shape), *digests(values)
            if found != (chunk.dtype, chunk.region.shape, chunk.fingerprint, chunk.crc):
                raise
            self.replaced.append(str(damage))
            return values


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
