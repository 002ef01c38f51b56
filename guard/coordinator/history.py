"""Gathers what is known of a run from its folder, its journal and its coordinator. It changes nothing."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from guard.coordinator import stored
from guard.errors import GuardError, UsageError
from guard.records import CheckpointReport, Incident
from guard.run_folder import RunFolder, check_run_name
from guard.wire.messages import History, RunQuery, RunStatus, unite

log = logging.getLogger(__name__)

_CALL_SECONDS = 20.0


def load_history(
    dir: str | os.PathLike[str] | None,
    name: str,
    *,
    incidents_only: bool = False,
    ask_coordinator: bool = True,
) -> History:
    """The run's own record, united with any journal at `dir/name` or `dir`, and with GUARD_ADDRESS's."""
    folder = RunFolder(dir, name)
    found: list[History] = []
    problems: list[GuardError] = []
    try:
        if record := folder.read_record():
            found.append(
                History(
                    name=name, run_id=record.run_id, overrides=record.overrides, incidents=record.incidents
                )
            )
    except GuardError as error:
        problems.append(error)
    address = os.environ.get("GUARD_ADDRESS") if ask_coordinator else None
    sources: list[Path | str] = [*_journals(folder), *([address] if address else [])]
    for source in sources:
        run_id = found[0].run_id if found else None
        try:
            history = _read(source, RunQuery(name=name, run_id=run_id, incidents_only=incidents_only))
            found.extend([history] if history else [])
        except GuardError as error:
            problems.append(error)
    if not found:
        raise problems[0] if problems else no_such_run(folder)
    for problem in problems:
        log.warning("the history may be incomplete: %s", problem)
    fullest = max(reversed(found), key=lambda history: history.totals.steps)
    return fullest.replace(
        incidents=unite(*(history.incidents for history in reversed(found))),
        overrides=max((history.overrides for history in found), key=lambda overrides: overrides.revision),
    )


def _read(source: Path | str, query: RunQuery) -> History | None:
    if isinstance(source, Path):
        with stored.reading(source) as reader:
            return reader.history(query) if reader else None
    # Reading a folder should not cost the start of gRPC.
    from guard.wire.client import Client
    from guard.wire.endpoint import Endpoint
    from guard.wire.methods import READ_HISTORY, UnknownRun

    with Client(Endpoint.from_environment(source, "operator")) as client:
        try:
            return client.call(READ_HISTORY, query, _CALL_SECONDS)
        except UnknownRun:
            return None


def last_status(folder: RunFolder) -> RunStatus | None:
    """How a run was left, for when no coordinator answers for it."""
    record = folder.read_record()
    for path in _journals(folder):
        with stored.reading(path) as reader:
            found = reader.find(folder.name, record.run_id if record else None) if reader else None
            if reader and found:
                run, header = found
                incidents = unite(reader.entries(run, Incident), record.incidents if record else ())
                return header.status(reader.overrides(run), incidents, reader.entries(run, CheckpointReport))
    if record is None:
        return None
    return RunStatus(
        name=folder.name,
        run_id=record.run_id,
        state="unknown",
        settings=record.overrides.latest,
        incidents=len(record.incidents),
        last_incident=record.incidents[-1] if record.incidents else None,
    )


def run_names(dir: str | os.PathLike[str] | None) -> list[str]:
    """The runs that have a folder in `dir`, or a place in a journal there."""
    any_run = RunFolder(dir, "run")
    parent = any_run.path.rpartition("/")[0] or "/"
    try:
        children = any_run.fs.ls(parent, detail=False)
    except OSError:
        return []
    names = {
        child.rstrip("/").rpartition("/")[2] for child in children if any_run.fs.isfile(f"{child}/run.json")
    }
    if any_run.local_path:
        with stored.reading(any_run.local_path.parent / stored.FILE_NAME) as reader:
            names.update(reader.names() if reader else ())
    return sorted(filter(_is_run_name, names))


def no_such_run(folder: RunFolder) -> UsageError:
    dir = folder.url.rpartition("/")[0] or "/"
    known = ", ".join(run_names(dir)[:10]) or "none"
    shown = re.sub(r"//[^/]*@", "//", dir)  # a URL may hold a password
    return UsageError(f"no run named {folder.name!r} in {shown} (it has: {known}): check --dir and --name")


def _is_run_name(name: str) -> bool:
    try:
        return bool(check_run_name(name))
    except UsageError:
        return False


def _journals(folder: RunFolder) -> Iterator[Path]:
    if folder.local_path:
        yield folder.local_path / stored.FILE_NAME
        yield folder.local_path.parent / stored.FILE_NAME
