"""The journal's format, and how it is read. Nothing here writes."""

import math
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError, field_serializer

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
from guard.wire.messages import History, Loss, Order, RunQuery, RunStatus, Totals

R = TypeVar("R", bound=Record)

FILE_NAME = "journal.sqlite"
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
    last_loss: Loss | None = None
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
        """As far as the journal tells it: only a live coordinator knows that a run is running."""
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


def check_version(db: sqlite3.Connection, path: Path) -> int:
    """0 for a journal that is still empty."""
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise GuardError(f"{path} has format version {version}: upgrade training-guard")
    return version


@contextmanager
def reading(path: Path) -> Iterator["Reader | None"]:
    """A consistent view of a journal, live or not; None if there is none. It changes no file."""
    if not path.is_file():
        yield None
        return
    # With no write-ahead log there is no writer, and `immutable` spares a read-only folder the side files.
    mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)) as db:
            db.execute("BEGIN")
            yield Reader(db) if check_version(db, path) else None
    except (sqlite3.Error, ValidationError) as error:
        raise GuardError(f"cannot read the journal {path}: {error}") from None


class Reader:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def find(self, name: str, run_id: str | None = None) -> tuple[int, RunHeader] | None:
        """The key and the header of that run; without an id, of the latest under the name."""
        query = (
            "SELECT run, body FROM runs WHERE name = ? AND run_id = coalesce(?, run_id) ORDER BY updated DESC"
        )
        row = self._db.execute(query, (name, run_id)).fetchone()
        return (row[0], RunHeader.model_validate_json(row[1])) if row else None

    def names(self, since: float = 0.0) -> list[str]:
        query = "SELECT name FROM runs WHERE updated >= ? GROUP BY name ORDER BY max(updated)"
        return [name for (name,) in self._db.execute(query, (since,))]

    def entries(self, run: int, kind: type[R]) -> tuple[R, ...]:
        query = "SELECT body FROM entries WHERE run = ? AND kind = ? ORDER BY rowid"
        return tuple(
            kind.model_validate_json(body) for (body,) in self._db.execute(query, (run, KINDS[kind]))
        )

    def entry(self, run: int, kind: type[R], id: str) -> R | None:
        query = "SELECT body FROM entries WHERE run = ? AND kind = ? AND id = ?"
        row = self._db.execute(query, (run, KINDS[kind], id)).fetchone()
        return kind.model_validate_json(row[0]) if row else None

    def overrides(self, run: int) -> Overrides:
        return self.entry(run, Overrides, "") or Overrides()

    def steps(self, run: int) -> tuple[StepReport, ...]:
        query = f"SELECT {STEP_COLUMNS} FROM steps WHERE run = ? ORDER BY revision, step"
        return tuple(_step(*row) for row in self._db.execute(query, (run,)))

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


def _step(step: int, revision: int, *values: float | None) -> StepReport:
    time, seconds, guard_seconds, loss = (math.nan if value is None else value for value in values[:4])
    return StepReport(step, revision, time, seconds, guard_seconds, loss, *values[4:])  # SQLite has no NaN
