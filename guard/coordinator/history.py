"""Gathers what is known of a run from its folder, its journal and its coordinator. It changes nothing."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from operator import attrgetter

from guard.coordinator import stored
from guard.errors import GuardError, UsageError
from guard.records import CheckpointReport, Incident
from guard.runs.run_folder import RunFolder, RunRecord, check_run_name
from guard.text.display import without_password
from guard.wire.messages import History, RunQuery, RunStatus, Totals, merge_incidents

log = logging.getLogger(__name__)

_CALL_SECONDS = 20.0


def load_history(
    dir: str | os.PathLike[str] | None,
    name: str,
    *,
    incidents_only: bool = False,
    ask_coordinator: bool = True,
) -> History:
    """Merge what run.json, history.sqlite, a journal at `dir/name` or `dir`, and GUARD_ADDRESS know."""
    folder = RunFolder(dir, name)
    problems: list[GuardError] = []
    found: list[History] = []
    with _noting(problems):
        record = folder.read_record()
        if record:
            found.append(
                History(
                    name=name, run_id=record.run_id, overrides=record.overrides, incidents=record.incidents
                )
            )

    def query() -> RunQuery:
        return RunQuery(name=name, run_id=found[0].run_id if found else None, incidents_only=incidents_only)

    for journal in _journals(folder):
        with _noting(problems), journal as reader:
            if reader and (history := reader.history(query())):
                found.append(history)
    if ask_coordinator and (address := os.environ.get("GUARD_ADDRESS")):
        with _noting(problems):
            history = _ask(address, query())
            if history:
                found.append(history)
    _tell(problems, fatal=not found)
    if not found:
        raise no_such_run(folder)
    return _merge(found).replace(name=name)


def recover_record(folder: RunFolder, *, shared_journal: bool) -> RunRecord | None:
    """Rebuild run.json from the journals. A `shared_journal` may know an older run of that name."""
    found: list[History] = []
    for journal in _journals(folder, shared=shared_journal):
        query = RunQuery(name=folder.name, run_id=found[0].run_id if found else None, incidents_only=True)
        with contextlib.suppress(GuardError), journal as reader:
            if reader and (history := reader.history(query)):
                found.append(history)
    if not found:
        return None
    history = _merge(found)
    return RunRecord(run_id=history.run_id, overrides=history.overrides, incidents=history.incidents)


def _merge(found: list[History]) -> History:
    """Merge sources, ordered from the run's files to the coordinator, which alone hears the launcher."""
    latest = max(reversed(found), key=lambda history: max((step.time for step in history.steps), default=0))
    ranked = [*(history for history in found if history is not latest), latest]
    steps = {(each.revision, each.step): each for history in ranked for each in history.steps}
    return latest.replace(
        incidents=merge_incidents(*(history.incidents for history in reversed(found))),
        overrides=max((history.overrides for history in found), key=lambda overrides: overrides.revision),
        totals=_totals(found),
        steps=tuple(steps[key] for key in sorted(steps)),
        faults=_each_once((history.faults for history in ranked), "incident.id"),
        directives=_each_once((history.directives for history in ranked), "id"),
        checkpoints=_each_once((history.checkpoints for history in ranked), "name"),
        orders=_each_once((history.orders for history in ranked), "command.id"),
    )


def _totals(found: list[History]) -> Totals:
    """Add up the sources that cover different starts of the run. Of those that overlap, take the longest."""
    longest, *others = sorted(found, key=lambda history: history.totals.steps)[::-1]
    sums = longest.totals.model_dump()
    counted = {step.time for step in longest.steps}
    for history in others:
        times = {step.time for step in history.steps}
        if times and times.isdisjoint(counted):
            counted |= times
            for name, amount in history.totals.model_dump().items():
                sums[name] += amount
    return Totals(**sums)


def _each_once(sources: Iterable[Iterable[stored.R]], key: str) -> tuple[stored.R, ...]:
    return tuple({attrgetter(key)(each): each for source in sources for each in source}.values())


@contextlib.contextmanager
def _noting(problems: list[GuardError]) -> Iterator[None]:
    try:
        yield
    except GuardError as error:
        problems.append(error)


def _tell(problems: list[GuardError], *, fatal: bool) -> None:
    for problem in problems:
        if fatal:
            raise problem
        log.warning("the history may be incomplete: %s", problem)


def _ask(address: str, query: RunQuery) -> History | None:
    # Reading a folder should not cost the start of gRPC.
    from guard.wire.client import Client
    from guard.wire.endpoint import Endpoint
    from guard.wire.methods import READ_HISTORY, UnknownRun

    with Client(Endpoint.from_environment(address, "operator")) as client:
        try:
            return client.call(READ_HISTORY, query, _CALL_SECONDS)
        except UnknownRun:
            return None


def last_status(folder: RunFolder) -> RunStatus | None:
    """Return how a run was left, for when no coordinator answers for it."""
    problems: list[GuardError] = []
    record = None
    found = []
    with _noting(problems):
        record = folder.read_record()
    if record:
        found.append(
            RunStatus(
                name=folder.name,
                run_id=record.run_id,
                state="unknown",
                settings=record.overrides.latest,
                incidents=len(record.incidents),
                last_incident=record.incidents[-1] if record.incidents else None,
            )
        )
    for place, journal in enumerate(_journals(folder)):
        with _noting(problems), journal as reader:
            run_id = found[0].run_id if found else None
            entry = reader.find(folder.name, run_id) if reader else None
            if reader and entry:
                run, header = entry
                incidents = merge_incidents(reader.entries(run, Incident), record.incidents if record else ())
                checkpoints = reader.entries(run, CheckpointReport)
                status = header.status(reader.overrides(run), incidents, checkpoints)
                may_be_running = place == 0 and header.outcome is None  # under a coordinator elsewhere
                found.append(status.replace(state="unknown") if may_be_running else status)
    _tell(problems, fatal=not found)
    latest = max(reversed(found), key=lambda each: each.last_step.time if each.last_step else 0, default=None)
    return latest.replace(name=folder.name) if latest else None


def run_names(dir: str | os.PathLike[str] | None) -> list[str]:
    """List the runs that have a folder in `dir`, or a place in a journal there."""
    any_run = RunFolder(dir, "run")
    parent = any_run.path.rpartition("/")[0] or "/"
    try:
        children = any_run.fs.ls(parent, detail=False)
    except OSError:
        return []
    names = {
        child.rstrip("/").rpartition("/")[2] for child in children if any_run.fs.exists(f"{child}/run.json")
    }
    if any_run.local_path:
        problems: list[GuardError] = []
        with _noting(problems), stored.reading(any_run.local_path.parent / stored.FILE_NAME) as reader:
            names.update(reader.names() if reader else ())
        _tell(problems, fatal=not names)
    return sorted(filter(_is_run_name, names))


def no_such_run(folder: RunFolder) -> UsageError:
    dir = folder.url.rpartition("/")[0] or "/"
    known = ", ".join(run_names(dir)[:10]) or "none"
    shown = without_password(dir)
    return UsageError(f"no run named {folder.name!r} in {shown} (it has: {known}): check --dir and --name")


def _is_run_name(name: str) -> bool:
    try:
        return bool(check_run_name(name))
    except UsageError:
        return False


def _journals(
    folder: RunFolder, *, shared: bool = True
) -> Iterator[contextlib.AbstractContextManager[stored.Reader | None]]:
    """Yield the history file, then an embedded coordinator's journal, then that of a `guard serve`."""
    yield _reading_history_file(folder)
    if folder.local_path:
        yield stored.reading(folder.local_path / stored.FILE_NAME, home=folder.name)
        if shared:
            yield stored.reading(folder.local_path.parent / stored.FILE_NAME)


@contextlib.contextmanager
def _reading_history_file(folder: RunFolder) -> Iterator[stored.Reader]:
    path = f"{folder.url}/{stored.HISTORY_FILE}"
    db = stored.load_history_file(folder.read_file(stored.HISTORY_FILE), folder.name, path)
    with stored.explained("read", path), contextlib.closing(db):
        yield stored.Reader(db)
