"""Opens a checkpoint that is one file, whatever its extension says."""

import contextlib
import errno
import io
from collections.abc import Iterator
from typing import IO, Any

from guard.errors import CheckpointError, GuardError
from guard_agents.checkpoints.storage import Folder, MissingFile
from guard_agents.comm.exchange import CheckpointUnreachable
from guard_agents.loading.formats.safetensors_file import read_safetensors
from guard_agents.loading.formats.source import OpenCheckpoint
from guard_agents.loading.formats.torch_file import LEGACY_MAGIC, ZIP_MAGIC, read_torch_legacy, read_torch_zip

_MISTAKEN_FOR_CHECKPOINTS = {
    b"version https://git-lfs": "a Git LFS pointer, not the checkpoint: run `git lfs pull`",
    b"<": "a web page, not a checkpoint: the download failed",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"\x80": "a plain pickle or damaged: only torch.save files can be read without running code",
    b"\0" * 16: "damaged: it starts with zeros",
}


def read_file(folder: Folder, name: str, open_files: contextlib.ExitStack) -> OpenCheckpoint:
    return _read(open_files.enter_context(folder.open(name)), folder.size(name), name)


def read_file_by_ranges(folder: Folder, name: str) -> OpenCheckpoint:
    """Keeps nothing open, since there can be more ranks' files than a process may have open."""
    size = folder.size(name)
    return _read(io.BufferedReader(_Ranges(folder, name, size)), size, name)


class _Ranges(io.RawIOBase):
    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self._folder, self._name, self._size, self._position = folder, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        content = self._folder.read_range(self._name, self._position, length)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _read(file: IO[bytes], size: int, name: str) -> OpenCheckpoint:
    with parsing(name):
        head = file.read(32)
        file.seek(0)
        if head.startswith(ZIP_MAGIC):
            return read_torch_zip(file, size, name)
        if LEGACY_MAGIC in head:
            return read_torch_legacy(file, size, name)
        if head[8:9] == b"{":
            return read_safetensors(file, size, name)
    if size < 16:
        raise CheckpointError(f"{name} is empty or truncated: it has {size} bytes")
    for magic, verdict in _MISTAKEN_FOR_CHECKPOINTS.items():
        if head.startswith(magic):
            raise CheckpointError(f"{name} is {verdict}")
    raise CheckpointError(f"{name} is damaged or not a checkpoint: it is neither torch.save nor safetensors")


@contextlib.contextmanager
def parsing(name: str) -> Iterator[None]:
    """Damaged input can trip a parser in any way at all."""
    try:
        yield
    except CheckpointUnreachable:
        raise
    except Exception as error:
        if (cause := _fault_of_the_machine(error)) is not None:
            raise CheckpointUnreachable(
                f"cannot read {name}: {type(cause).__name__}: {cause!s:.300}"
            ) from cause
        if isinstance(error, GuardError):
            raise
        raise CheckpointError(
            f"{name} is damaged or cannot be read: {type(error).__name__}: {error!s:.300}"
        ) from error


def _fault_of_the_machine(error: BaseException | None) -> BaseException | None:
    """The lack of memory or the I/O error behind `error`, if any. It says nothing against the file."""
    while error is not None and not isinstance(error, MissingFile):
        if (
            isinstance(error, MemoryError | ConnectionError | PermissionError | TimeoutError)
            or (isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE, errno.ENOMEM))
            or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
        ):
            return error
        error = error.__cause__ or error.__context__
    return None
