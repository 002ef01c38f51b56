"""Where a run keeps its files, and the record of it that needs no coordinator to read."""

import contextlib
import logging
import os
import re
import time

import fsspec
from pydantic import Field, ValidationError

from guard.deadline import call_with_timeout
from guard.errors import GuardError, UsageError
from guard.paths import user_path
from guard.records import Incident, Overrides, Record
from guard.records.base import new_id

log = logging.getLogger(__name__)

DEFAULT_DIR = "runs"
RECORD_FILE = "run.json"
RECORD_VERSION = 1
STORAGE_SECONDS = 60.0
"""The longest wait for one small file."""
_YEAR_9999 = 253_370_764_800.0
_NAME = re.compile(r"\w[\w .+=@,-]{0,99}(?<![ .])")


def check_run_name(name: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UsageError(
            f"bad run name {name!r:.120}: use up to 100 letters, digits, spaces and _.+=@,- "
            "starting with a letter or digit and not ending in a dot or space"
        )
    return name


def new_run_name() -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{new_id()[:6]}"


def plausible_time(seconds: float) -> float:
    """A stored Unix time, or 0 in place of one that no calendar can show."""
    return seconds if 0 <= seconds < _YEAR_9999 else 0.0


def set_aside_name(name: str) -> str:
    return f"{name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{new_id()[:4]}"


class StorageError(UsageError):
    """The run folder did not answer, or refused. That says nothing about its files."""


class DamagedFile(GuardError):
    """One of a run's records was read, and makes no sense."""


class _Versioned(Record):
    version: int = RECORD_VERSION


class RunRecord(_Versioned):
    """The content of run.json: what a resume needs besides a checkpoint."""

    run_id: str = Field(default_factory=new_id)
    overrides: Overrides = Overrides()
    incidents: tuple[Incident, ...] = ()


class RunFolder:
    """`<dir>/<name>`, on a file system or at an fsspec URL.

    Reads have a time limit. Writes have none, lest a late one overtake the next: give them a thread.
    """

    def __init__(self, dir: str | os.PathLike[str] | None, name: str) -> None:
        self.name = check_run_name(name)
        root = DEFAULT_DIR if dir is None else os.fspath(dir).removeprefix("file://")
        self.local_path = None if "://" in root else user_path(root).absolute() / name
        self.url = str(self.local_path or f"{root.rstrip('/')}/{name}")
        try:
            self.fs, self.path = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except Exception as error:  # each fsspec backend has errors of its own
            raise UsageError(f"cannot use {root} as a run folder: {error}") from None

    @property
    def checkpoints_url(self) -> str:
        return f"{self.url}/checkpoints"

    def read_record(self) -> RunRecord | None:
        if (content := self.read_file(RECORD_FILE)) is None:
            return None
        path = f"{self.url}/{RECORD_FILE}"
        try:
            if (version := _Versioned.model_validate_json(content).version) > RECORD_VERSION:
                raise GuardError(f"{path} has version {version}: upgrade training-guard")
            record = RunRecord.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise DamagedFile(f"{path} is damaged or from a newer release: {problem}") from None
        if missing := sorted({"run_id", "overrides"} - record.model_fields_set):
            raise DamagedFile(f"{path} is damaged: it has no {missing[0]}")
        return record.replace(
            incidents=tuple(each.replace(time=plausible_time(each.time)) for each in record.incidents)
        )

    def write_record(self, record: RunRecord) -> None:
        self.write_file(RECORD_FILE, record.model_dump_json(indent=1).encode())

    def read_file(self, name: str) -> bytes | None:
        """None if there is no such file."""
        try:
            return call_with_timeout(
                lambda: bytes(self.fs.cat_file(f"{self.path}/{name}")), STORAGE_SECONDS, "the read"
            )
        except (FileNotFoundError, NotADirectoryError):
            return None
        except IsADirectoryError:
            raise DamagedFile(f"{self.url}/{name} is a folder, where a file should be") from None
        except Exception as error:  # each fsspec backend has errors of its own
            raise StorageError(f"cannot read {self.url}/{name}: {error}") from None

    def write_file(self, name: str, content: bytes) -> None:
        """Replace a file atomically."""
        if self.local_path is None:  # an object store shows an upload whole or not at all
            self.fs.pipe_file(f"{self.path}/{name}", content)
            return
        target = self.local_path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.draft")
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)

    def remove_file(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(f"{self.path}/{name}")

    def set_aside(self, name: str, damage: DamagedFile) -> None:
        """Rename a damaged file, so that a new one can take its place, and warn. It never fails."""
        new_name = set_aside_name(name)
        try:
            call_with_timeout(
                lambda: self.fs.mv(f"{self.path}/{name}", f"{self.path}/{new_name}"),
                STORAGE_SECONDS,
                "the renaming",
            )
            log.warning("%s. It was set aside as %s", damage, new_name)
        except Exception as error:  # each fsspec backend has errors of its own
            log.warning("%s. It could not be set aside: %s", damage, error)
