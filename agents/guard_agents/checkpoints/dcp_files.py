"""Writes files that torch.distributed.checkpoint can read, and checksums them on the way.

`dcp.save` is not used, because it exchanges pickles between ranks, and warns in a lone process.
"""

import contextlib
import hashlib
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, cast

import torch
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.storage import WriteResult

from guard_agents.checkpoints.index import StoredTensor
from guard_agents.checkpoints.manifest import FROZEN, Extent, Region
from guard_agents.checkpoints.scalars import torch_constant
from guard_agents.checkpoints.storage import BYTES_PER_CALL, Folder
from guard_agents.checkpoints.worker import storage_call
from guard_agents.torch_internals.serialization import dcp_location

DCP_METADATA = ".metadata"


def write_tensors(folder: Folder, name: str, tensors: Iterable[torch.Tensor]) -> list[Extent]:
    with folder.create(name) as file:
        return _serialize(file, name, tensors)


def measure_tensors(tensors: Iterable[torch.Tensor]) -> list[Extent]:
    """The extents that `write_tensors` would give, but for the file's name."""
    return _serialize(_Counter(), "unnamed", tensors)


def _serialize(file: Any, name: str, tensors: Iterable[torch.Tensor]) -> list[Extent]:
    extents = []
    for tensor in tensors:
        stream = _ChecksummedStream(file, name)
        torch.save(_alone_on_host(tensor), cast(IO[bytes], stream))
        extents.append(stream.extent())
    return extents


def _alone_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """`torch.save` would write all the memory that a view lies in."""
    tensor = tensor.detach().cpu()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def write_metadata(folder: Folder, tensors: Mapping[str, StoredTensor]) -> Extent:
    """Write the index with which torch alone can read the tensors."""
    described: dict[str, Any] = {}
    results, linked = [], set(folder.names())
    for key, tensor in tensors.items():
        properties = TensorProperties(dtype=torch_constant(tensor.dtype, torch.dtype))
        chunks = [_chunk(chunk.region) for chunk in tensor.chunks]
        described[key] = TensorStorageMetadata(properties, torch.Size(tensor.shape), chunks)
        for chunk in tensor.chunks:
            path = chunk.extent.file
            if chunk.extent.is_frozen and path not in linked:
                path = f"../{FROZEN}/{path}"
            place = dcp_location(path, chunk.extent.start, chunk.extent.length)
            results.append(WriteResult(MetadataIndex(key, chunk.region.offset), chunk.extent.length, place))
    metadata = Metadata(described, planner_data={key: (key,) for key in described})
    with folder.create(DCP_METADATA) as file:
        stream = _ChecksummedStream(file, DCP_METADATA)
        writer = FileSystemWriter(".", sync_files=False)  # the folder does the syncing
        writer.fs = _OneStream(stream)
        writer.finish(metadata, [results])
        return stream.extent()


def write_bytes(folder: Folder, name: str, content: bytes) -> Extent:
    with folder.create(name) as file:
        stream = _ChecksummedStream(file, name)
        stream.write(content)
        return stream.extent()


def _chunk(region: Region) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(region.offset), torch.Size(region.shape))


class _Counter:
    """A file that keeps nothing but its length."""

    _length = 0

    def tell(self) -> int:
        return self._length

    def write(self, content: memoryview) -> None:
        self._length += len(content)


class _ChecksummedStream(io.RawIOBase):
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name, self._start = file, name, file.tell()
        self._length = 0
        self._digest = hashlib.sha256()
        self._error: Exception | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._start + self._length

    def write(self, content: Any) -> int:
        view = memoryview(content).cast("B")
        self._length += len(view)
        if self._error is None:
            try:
                for start in range(0, len(view), BYTES_PER_CALL):
                    self._digest.update(view[start : start + BYTES_PER_CALL])
                    with storage_call():
                        self._file.write(view[start : start + BYTES_PER_CALL])
            except Exception as error:  # torch's zip writer would replace it with "unexpected pos"
                self._error = error
        return len(view)

    def extent(self) -> Extent:
        if self._error is not None:
            raise self._error
        return Extent(
            file=self._name, start=self._start, length=self._length, sha256=self._digest.hexdigest()
        )


class _OneStream(FileSystem):
    def __init__(self, stream: io.IOBase) -> None:
        self._stream = stream

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[io.IOBase]:
        yield self._stream

    def exists(self, path: Any) -> bool:
        return False

    def rename(self, path: Any, new_path: Any) -> None:
        """The stream has its final name already: it is the manifest that commits a checkpoint."""
