"""The files that a run keeps of its failed steps, as far as their names tell. It needs no torch."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from guard.errors import UsageError
from guard.records import Incident
from guard.runs.run_folder import STORAGE_SECONDS, RunFolder, StorageError
from guard.system.deadline import call_with_timeout

_FOLDER = "repro"
_NAME = re.compile(r"(?P<stem>step-\d+-\w+)(\.rank\d+)?(?P<weights>\.weights)?\.pt")
_STEPS_SHOWN = 10
_WHICH_ARE_SAVED = (
    "One is saved for a step that failed under guard.watch or a Trainer, within `repro.max_size`. "
    "The step of a hand-written loop under `guard exec` cannot be run again: that needs guard.watch"
)


class ReproFile(NamedTuple):
    """One of the files of a reproduction."""

    name: str
    stem: str
    has_weights: bool
    size: int


def stem_of(incident: Incident) -> str:
    """With the incident's id, so that no other run of the same name takes the files for its own."""
    return f"step-{incident.step}-{incident.id}"


def file_name(stem: str, rank: int | None = None, *, weights: bool = False) -> str:
    """In the run's folder. With no `rank`, the file is that of the rank at fault."""
    return f"{_FOLDER}/{stem}{'' if rank is None else f'.rank{rank}'}{'.weights' * weights}.pt"


def list_files(folder: RunFolder) -> list[ReproFile]:
    try:
        entries = folder.fs.ls(f"{folder.path}/{_FOLDER}", detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [
        ReproFile(f"{_FOLDER}/{parts[0]}", parts["stem"], bool(parts["weights"]), entry["size"])
        for entry in entries
        if (parts := _NAME.fullmatch(entry["name"].rpartition("/")[2]))
    ]


def choose(folder: RunFolder, incidents: Sequence[Incident], step: int | None) -> Incident:
    """The latest of the run's incidents, or of those at `step`, that has a reproduction."""
    try:
        files = call_with_timeout(lambda: list_files(folder), STORAGE_SECONDS, "the listing")
    except Exception as error:  # each fsspec backend has errors of its own
        raise StorageError(f"cannot list {folder.url}/{_FOLDER}: {error}") from None
    names = {file.name for file in files}
    saved = [incident for incident in incidents if file_name(stem_of(incident)) in names]
    if chosen := [incident for incident in saved if step in (None, incident.step)]:
        return chosen[-1]
    if not saved:
        raise UsageError(f"the run {folder.name!r} has no reproduction. {_WHICH_ARE_SAVED}")
    steps = sorted({incident.step for incident in saved})
    shown = "..., " * (len(steps) > _STEPS_SHOWN) + ", ".join(map(str, steps[-_STEPS_SHOWN:]))
    raise UsageError(f"the run {folder.name!r} has no reproduction of step {step} (it has: {shown})")
