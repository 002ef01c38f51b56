"""A folder on a file system or at an fsspec URL, whose errors tell damage from an outage."""

import contextlib
import io
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from guard.errors import CheckpointError, UsageError
from guard.runs.fence import Fence
from guard.runs.run_folder import draft_name
from guard.system.paths import user_path
from guard_agents.checkpoints.worker import storage_call
from guard_agents.comm.exchange import CheckpointUnreachable

T = TypeVar("T")

BYTES_PER_CALL = 16 << 20
"""Bounded, so that a call that takes long is a stall and not a big tensor."""


class MissingFile(CheckpointError):
    """The storage answered, and the file is not there."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name

    def __str__(self) -> str:
        return f"{self.name} is missing"


class Folder:
    """A path on any storage. Its methods raise MissingFile or CheckpointUnreachable, and nothing else.

    With a `fence`, every write and removal fails once the job has lost the run that the folder is part of.
    """

    def __init__(self, fs: Any, path: str, fence: Fence | None = None) -> None:
        self.fs = fs
        self.fence = fence
        self.path = path.rstrip("/") or "/"
        self.is_local = isinstance(fs, LocalFileSystem)

    @classmethod
    def at(cls, url: str | os.PathLike[str], fence: Fence | None = None) -> "Folder":
        url = os.fspath(url).removeprefix("file://")
        if "://" not in url:
            return cls(LocalFileSystem(), str(user_path(url).absolute()), fence)
        try:
            fs, path = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UsageError(f"cannot open {url}: {error}") from None
        return cls(fs, path, fence)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.fs, self._path_of(name), self.fence)

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.fs.unstrip_protocol(self.path))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Folder":
        return Folder(self.fs, self.path.rpartition("/")[0], self.fence)

    def names(self) -> list[str]:
        """What the folder holds; nothing if it is not there."""
        try:
            with self._reaching(""):
                paths = self.fs.ls(self.path, detail=False)
        except MissingFile:
            return []
        inside = (path.rstrip("/") for path in paths)
        return sorted(path.rpartition("/")[2] for path in inside if path != self.path)

    def kind(self) -> str | None:
        """Either "file" or "directory"; None when nothing is at this path."""
        try:
            return str(self._info("")["type"])
        except MissingFile:
            return None
        except CheckpointUnreachable as error:
            # A role that is limited to `runs/*` may list that folder, but not ask about the key `runs`.
            if isinstance(error.__cause__, PermissionError) and self.names():
                return "directory"
            raise

    def modified(self) -> float:
        """In seconds since the epoch; 0 where the storage does not say."""
        info = self._info("")
        moment = info.get("mtime") or info.get("LastModified") or 0
        return float(moment.timestamp() if hasattr(moment, "timestamp") else moment)

    def size(self, name: str) -> int:
        return int(self._info(name)["size"])

    def read(self, name: str) -> bytes:
        with self._reaching(name):
            return bytes(self.fs.cat_file(self._path_of(name)))

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        """Fewer bytes than asked for come back if the file ends early."""
        content, end = io.BytesIO(), offset + length
        for start in range(offset, end, BYTES_PER_CALL):
            with self._reaching(name):
                part = self.fs.cat_file(
                    self._path_of(name), start=start, end=min(start + BYTES_PER_CALL, end)
                )
            if length <= BYTES_PER_CALL:
                return bytes(part)
            content.write(part)
        return content.getvalue()

    def open(self, name: str) -> IO[bytes]:
        with self._reaching(name):
            path = self._path_of(name)
            file: IO[bytes] = Path(path).open("rb") if self.is_local else self.fs.open(path, "rb")  # noqa: SIM115
            return file

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """A new file, which is on the disk or in the object store once the block has ended.

        Each write to it belongs inside `storage_call`.
        """
        create = self._create_local if self.is_local else self._create_remote
        with self._translating_errors(name, writing=True), create(self._path_of(name)) as file:
            yield file

    def replace(self, name: str, content: bytes) -> None:
        """Write a file that readers see whole or not at all."""
        with self._reaching(name, writing=True):
            if not self.is_local:  # an object store shows an upload only when it is complete
                self._check_fence()
                self._in_new_folder(lambda: self.fs.pipe_file(self._path_of(name), content))
                return
            draft = self._path_of(draft_name(name))
            with self._create_local(draft) as file:
                file.write(content)
            self._check_fence()
            Path(draft).replace(self._path_of(name))
            _sync_directory(self.path)

    def link(self, name: str, source: "Folder") -> None:
        """Make a hard link to the file of that name in `source`, if the storage has such links."""
        if self.is_local:
            with self._reaching(name, writing=True), contextlib.suppress(OSError):
                self._check_fence()
                os.link((source / name).path, self._path_of(name))

    def remove(self, name: str) -> None:
        """Remove a file, or a folder with all in it, if it is there."""
        with contextlib.suppress(MissingFile), self._reaching(name):
            self._check_fence()
            if self.is_local:
                _remove_local(self._path_of(name))
            else:
                self.fs.rm(self._path_of(name), recursive=True)

    def _check_fence(self) -> None:
        if self.fence is not None:
            self.fence.check()

    def _info(self, name: str) -> dict[str, Any]:
        path = self._path_of(name)
        with self._reaching(name):
            return dict(self.fs.info(os.path.realpath(path) if self.is_local else path))

    def _path_of(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}" if name else self.path

    @contextlib.contextmanager
    def _create_local(self, path: str) -> Iterator[IO[bytes]]:
        with storage_call():
            self._check_fence()
            if not Path(self.path).is_dir():
                Path(self.path).mkdir(parents=True, exist_ok=True)
                _sync_directory(self.parent.path)
            file = Path(path).open("wb")  # noqa: SIM115
        try:
            yield file
            with storage_call():
                file.flush()
                os.fsync(file.fileno())
                if hasattr(os, "posix_fadvise"):  # so that reading back reads the disk, not the page cache
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            with contextlib.closing(file), storage_call():
                file.close()

    def _in_new_folder(self, write: Callable[[], T]) -> T:
        """Object stores need no folders, and making one asks for rights on the whole bucket."""
        try:
            return write()
        except FileNotFoundError:
            self.fs.makedirs(self.path, exist_ok=True)
            return write()

    @contextlib.contextmanager
    def _create_remote(self, path: str) -> Iterator[IO[bytes]]:
        with storage_call():
            self._check_fence()
            file = self._in_new_folder(lambda: self.fs.open(path, "wb"))
        try:
            yield file
            with storage_call():
                self._check_fence()  # the upload shows only now
                file.close()
        except BaseException:
            with contextlib.suppress(Exception), storage_call():
                file.discard()
            with contextlib.suppress(AttributeError):
                file.closed = True  # or its finalizer would try the upload again
            raise

    @contextlib.contextmanager
    def _reaching(self, name: str, *, writing: bool = False) -> Iterator[None]:
        with self._translating_errors(name, writing=writing), storage_call():
            yield

    @contextlib.contextmanager
    def _translating_errors(self, name: str, *, writing: bool) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # each fsspec backend has exceptions of its own
            if not writing and isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
                raise MissingFile(name or str(self)) from None
            verb = "write" if writing else "reach"
            raise CheckpointUnreachable(
                f"cannot {verb} {self / name}: {str(error) or type(error).__name__}"
            ) from error


def _remove_local(path: str) -> None:
    # fsspec's own `rm` would read the brackets of a folder such as "sweep[3]" as a pattern.
    if Path(path).is_dir() and not Path(path).is_symlink():
        shutil.rmtree(path)
    else:
        Path(path).unlink()


def _sync_directory(path: str) -> None:
    with contextlib.suppress(OSError):  # some network file systems cannot, and need not
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
