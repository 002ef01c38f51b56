"""The journal's format, and how it is read. Nothing here writes."""

import math
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, field_serializer

from guard.config import GuardConfig
from guard.errors import GuardError
from guard.policy.restarts import RestartBudget
from guard.records import (
    CheckpointReport,
    CheckpointState,
    Directive,
    Fault,
    Incident,
    Outcome,
    Overrides,
    Record,
    StepReport,
    Worker,
)
from guard.runs.run_folder import DamagedFile, plausible_time
from guard.wire.messages import History, LostWorker, Order, RunQuery, RunStatus, Totals

R = TypeVar("R", bound=Record)

FILE_NAME = "journal.sqlite"
HISTORY_FILE = "history.sqlite"
"""Rank 0's own account of one run, in the journal's format. It is only ever replaced whole."""
VERSION = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE runs (
    run INTEGER PRIMARY KEY, name TEXT NOT NULL, run_id TEXT NOT NULL, updated REAL NOT NULL,
    body TEXT NOT NULL, UNIQUE (name, run_id)
);
CREATE TABLE entries (
    run INTEGER NOT NULL, kind TEXT NOT NULL, id TEXT NOT NULL, body TEXT NOT NULL, UNIQUE (run, kind, id)
);
CREATE TABLE steps (
    run INTEGER NOT NULL, step INTEGER NOT NULL, revision INTEGER NOT NULL, time REAL, seconds REAL,
    guard_seconds REAL, loss REAL, grad_norm REAL, lr REAL, loss_scale REAL, sparsity REAL,
    PRIMARY KEY (run, revision, step)
) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
"""
STEP_COLUMNS = "step, revision, time, seconds, guard_seconds, loss, grad_norm, lr, loss_scale, sparsity"
KINDS: dict[type[Record], str] = {
    Incident: "incident",
    Fault: "fault",
    Directive: "directive",
    CheckpointReport: "checkpoint",
    Order: "order",
    Overrides: "overrides",
}
_STEPS = TypeAdapter(tuple[StepReport, ...])
_WAL_FORMAT = b"\x02"  # byte 18 of an SQLite file


class RunHeader(Record):
    """What the coordinator must remember of a run, besides its entries."""

    leader: Worker
    """Rank 0 of the newest attempt."""
    config: GuardConfig
    budget: RestartBudget
    started: float
    """When the attempt registered, in Unix time."""
    updated: float
    outcome: Outcome | None = None
    last_loss: LostWorker | None = None
    last_step: StepReport | None = None
    furthest_step: int = -1
    totals: Totals = Totals()
    former_jobs: tuple[str, ...] = ()

    @field_serializer("config")
    def _only_what_was_chosen(self, config: GuardConfig) -> dict[str, Any]:
        return config.model_dump(mode="json", exclude_defaults=True)

    def status(
        self, overrides: Overrides, incidents: Iterable[Incident], checkpoints: Iterable[CheckpointReport]
    ) -> RunStatus:
        """Return the status as the journal tells it. Only a live coordinator knows that a run is running."""
        incidents = list(incidents)
        healthy = (checkpoint for checkpoint in checkpoints if checkpoint.state is CheckpointState.HEALTHY)
        return RunStatus(
            name=self.leader.run,
            run_id=self.leader.run_id,
            state=self.outcome or "lost",
            attempt=self.leader.attempt,
            world_size=self.leader.world_size,
            last_step=self.last_step,
            settings=overrides.latest,
            pruning=overrides.latest.pruning or self.config.pruning,
            incidents=len(incidents),
            last_incident=incidents[-1] if incidents else None,
            healthy_checkpoint=max(healthy, key=lambda checkpoint: checkpoint.step, default=None),
        )


def check_version(db: sqlite3.Connection, path: Path | str) -> int:
    """Return the format's version, or 0 for an empty journal. Raises if it is too new."""
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise GuardError(f"{path} has format version {version}: upgrade training-guard")
    return version


class JournalError(GuardError):
    """The journal's disk is full, or its file is out of reach."""


@contextmanager
def explained(action: str, path: Path | str) -> Iterator[None]:
    """Turns a failure into a `DamagedFile`, if the content is at fault, or else into a `JournalError`."""
    try:
        yield
    except (OSError, sqlite3.Error, ValueError, TypeError) as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
        is_content = code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        kind = DamagedFile if is_content and not isinstance(error, OSError) else JournalError
        raise kind(f"cannot {action} the journal {path}: {' '.join(str(error).split()):.200}") from None


@contextmanager
def reading(path: Path, home: str | None = None) -> Iterator["Reader | None"]:
    """Yield a consistent view of a journal, live or not, or None if there is none. It changes no file."""
    with explained("read", path), ExitStack() as stack:
        if not path.is_file():
            yield None
            return
        db = stack.enter_context(closing(_connect_read_only(path)))
        try:
            db.execute("BEGIN")
            version = check_version(db, path)
        except sqlite3.OperationalError as error:
            if getattr(error, "sqlite_errorname", "") != "SQLITE_READONLY_ROLLBACK":
                raise
            # Its writer was killed in a commit. Rolling that back is a write, so it is done to a copy.
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="guard")))
            for name in (f"{path.name}-journal", path.name):
                shutil.copyfile(path.with_name(name), scratch / name)
            db = stack.enter_context(closing(sqlite3.connect(scratch / path.name)))
            version = check_version(db, path)
        yield Reader(db, home) if version else None


def _connect_read_only(path: Path) -> sqlite3.Connection:
    with path.open("rb") as file:
        uses_wal = file.read(19)[18:] == _WAL_FORMAT
    # With no write-ahead log there is no writer, and `immutable` spares the folder the side files.
    is_closed = uses_wal and not path.with_name(f"{path.name}-wal").exists()
    mode = "immutable=1" if is_closed else "mode=ro"
    return sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)


def load_history_file(content: bytes | None, name: str, path: str) -> sqlite3.Connection:
    """Load the content into memory. Its run gets the `name`, as the folder may have been renamed."""
    with explained("read", path), ExitStack() as stack:
        db = stack.enter_context(closing(sqlite3.connect(":memory:", check_same_thread=False)))
        if content:
            db.deserialize(content)
        if not check_version(db, path):
            db.executescript(SCHEMA)
        Reader(db).verify()
        with db:
            db.execute("UPDATE OR REPLACE runs SET name = ?", (name,))
        stack.pop_all()
    return db


class Reader:
    """The queries on a journal."""

    def __init__(self, db: sqlite3.Connection, home: str | None = None) -> None:
        """`home` names the run in whose folder the journal lies. That folder may have been renamed."""
        self._db = db
        self._home = home

    def find(self, name: str, run_id: str | None = None) -> tuple[int, RunHeader] | None:
        """Return the key and the header of that run, or without an id, of the latest under the name."""
        query = "SELECT run, body FROM runs WHERE name = ? AND run_id = coalesce(?, run_id)"
        row = self._db.execute(f"{query} ORDER BY updated DESC", (name, run_id)).fetchone()
        if row is None and run_id is not None and name == self._home:
            query = "SELECT run, body FROM runs WHERE run_id = ?"
            row = self._db.execute(f"{query} ORDER BY updated DESC", (run_id,)).fetchone()
        if row is None:
            return None
        key, body = row
        header = RunHeader.model_validate_json(body)
        return key, header.replace(leader=header.leader.replace(run=name))

    def names(self, since: float = 0.0) -> list[str]:
        query = "SELECT name FROM runs WHERE updated >= ? GROUP BY name ORDER BY max(updated)"
        return [name for (name,) in self._db.execute(query, (since,))]

    def entries(self, run: int, kind: type[R]) -> tuple[R, ...]:
        query = "SELECT body FROM entries WHERE run = ? AND kind = ? ORDER BY rowid"
        return tuple(_parse(kind, body) for (body,) in self._db.execute(query, (run, KINDS[kind])))

    def entry(self, run: int, kind: type[R], id: str) -> R | None:
        query = "SELECT body FROM entries WHERE run = ? AND kind = ? AND id = ?"
        row = self._db.execute(query, (run, KINDS[kind], id)).fetchone()
        return _parse(kind, row[0]) if row else None

    def overrides(self, run: int) -> Overrides:
        return self.entry(run, Overrides, "") or Overrides()

    def steps(self, run: int) -> tuple[StepReport, ...]:
        query = f"SELECT {STEP_COLUMNS} FROM steps WHERE run = ? ORDER BY revision, step"
        return _STEPS.validate_python([_step(*row) for row in self._db.execute(query, (run,))])

    def verify(self) -> None:
        """Read every page and record, so that damage shows now and not in the middle of a run."""
        verdict = self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]
        if verdict != "ok":
            raise ValueError(verdict)
        self._db.execute(f"SELECT run, {STEP_COLUMNS} FROM steps LIMIT 1").fetchall()
        for run, header, *_ in self._db.execute(
            "SELECT run, body, name, run_id, updated FROM runs"
        ).fetchall():
            RunHeader.model_validate_json(header)
            for kind in KINDS:
                self.entries(run, kind)

    def history(self, query: RunQuery) -> History | None:
        found = self.find(query.name or "", query.run_id)
        if found is None:
            return None
        run, header = found
        history = History(
            name=header.leader.run,
            run_id=header.leader.run_id,
            outcome=header.outcome,
            overrides=self.overrides(run),
            incidents=tuple(sorted(self.entries(run, Incident), key=lambda incident: incident.time)),
            totals=header.totals,
        )
        if query.incidents_only:
            return history
        return history.replace(
            steps=self.steps(run),
            faults=self.entries(run, Fault),
            directives=self.entries(run, Directive),
            checkpoints=self.entries(run, CheckpointReport),
            orders=self.entries(run, Order),
        )


def _parse(kind: type[R], body: str) -> R:
    record = kind.model_validate_json(body)
    time = getattr(record, "time", 0.0)
    return record if time == plausible_time(time) else record.replace(time=plausible_time(time))


def _step(*row: Any) -> dict[str, Any]:
    step = dict(zip(STEP_COLUMNS.split(", "), row, strict=True))
    for name in ("seconds", "guard_seconds", "loss"):  # SQLite has no NaN
        step[name] = math.nan if step[name] is None else step[name]
    return step | {"time": plausible_time(step["time"] or 0.0)}
