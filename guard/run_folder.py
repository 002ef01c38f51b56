"""Where a run keeps its files, and the record of it that needs no coordinator to read."""

import os
import re
import time

import fsspec
from pydantic import Field, ValidationError

from guard.errors import GuardError, UsageError
from guard.paths import user_path
from guard.records import Incident, Overrides, Record
from guard.records.base import new_id

DEFAULT_DIR = "runs"
RECORD_VERSION = 1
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


class RunRecord(Record):
    version: int = RECORD_VERSION
    run_id: str = Field(default_factory=new_id)
    overrides: Overrides = Overrides()
    incidents: tuple[Incident, ...] = ()


class RunFolder:
    """`<dir>/<name>`, on a file system or at an fsspec URL."""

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
        try:
            record = RunRecord.model_validate_json(self.fs.cat_file(f"{self.path}/run.json"))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise GuardError(f"{self.url}/run.json is damaged or from a newer release: {problem}") from None
        if record.version > RECORD_VERSION:
            raise GuardError(f"{self.url}/run.json has version {record.version}: upgrade training-guard")
        return record

    def write_record(self, record: RunRecord) -> None:
        self.write_file("run.json", record.model_dump_json(indent=1).encode())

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
