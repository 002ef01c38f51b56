"""Writes the journal. Changes gather in memory, and `commit` makes them durable together."""

import logging
import sqlite3
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Self

from guard.coordinator import stored
from guard.coordinator.lock import FolderLock
from guard.coordinator.stored import JournalError, R, RunHeader
from guard.records import Record, StepReport
from guard.runs.fence import RunLost
from guard.runs.run_folder import DamagedFile, set_aside_name
from guard.wire import limits

log = logging.getLogger(__name__)

_STEP_ROW = attrgetter(*stored.STEP_COLUMNS.split(", "))
_UNSAVED_STEPS = 100_000  # they pile up only while the disk is full
_PUT_RUN = "INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?)"
_PUT_ENTRY = (
    "INSERT INTO entries VALUES (?, ?, ?, ?) ON CONFLICT (run, kind, id) DO UPDATE SET body = excluded.body"
)
_PUT_STEP = "INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_TRIM_ENTRIES = """
DELETE FROM entries WHERE rowid IN (
    SELECT rowid FROM entries WHERE run = ? AND kind = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?
)"""
# Of each stretch of `width` steps, the one with the highest loss stays, so that no spike is thinned away.
_THIN_STEPS = """
DELETE FROM steps WHERE (run, revision, step) IN (
    SELECT :run, revision, step FROM steps WHERE run = :run AND (revision, step) < (:revision, :step)
    EXCEPT
    SELECT :run, revision, step FROM (
        SELECT revision, step, max(coalesce(loss, 9e999)) FROM steps WHERE run = :run
        GROUP BY revision / :revisions, step / :width
    )
)"""


@dataclass
class _Changes:
    headers: dict[int, RunHeader] = field(default_factory=dict)
    entries: dict[tuple[int, str, str], Record] = field(default_factory=dict)
    steps: deque[tuple[int, StepReport]] = field(default_factory=lambda: deque(maxlen=_UNSAVED_STEPS))

    def absorb(self, later: "_Changes") -> None:
        self.headers |= later.headers
        self.entries |= later.entries
        self.steps += later.steps


class Database:
    """A journal's open connections, apart from the `Journal` so that another thread can open them."""

    def __init__(
        self, path: Path, writer: sqlite3.Connection, reader: stored.Reader, resources: ExitStack
    ) -> None:
        self.path = path
        self.writer = writer
        self.reader = reader
        self.last_key: int = writer.execute("SELECT coalesce(max(run), 0) FROM runs").fetchone()[0]
        self.close = resources.pop_all().close

    @classmethod
    def open(cls, dir: Path, *, embedded: bool = False) -> Self:
        """Lock and open the journal in `dir`, making one if there is none.

        An `embedded` one may be on a shared file system, where SQLite's write-ahead log does not work. It is
        also small, so it is checked, and replaced with a new one if it is damaged.
        """
        path = dir / stored.FILE_NAME
        with stored.explained("open", path), ExitStack() as stack:
            dir.mkdir(parents=True, exist_ok=True)
            stack.callback(FolderLock(dir).release)
            if embedded:
                _set_aside_if_damaged(path)
            db = stack.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
            is_new = not stored.check_version(db, path)
            db.execute(f"PRAGMA journal_mode = {'DELETE' if embedded else 'WAL'}")
            db.execute("PRAGMA synchronous = FULL")
            if is_new:
                db.executescript(stored.SCHEMA)
            reader = stack.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
            return cls(path, db, stored.Reader(reader, home=dir.name if embedded else None), stack)


def _set_aside_if_damaged(path: Path) -> None:
    try:
        if path.is_dir():
            raise DamagedFile(f"the journal {path} is a folder, where a file should be")
        with stored.explained("read", path), closing(sqlite3.connect(path)) as db:
            if stored.check_version(db, path) or db.execute("SELECT 1 FROM sqlite_master").fetchone():
                stored.Reader(db).verify()
    except DamagedFile as damage:
        new_name = set_aside_name(path.name)
        for suffix in ("-journal", "-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                path.with_name(path.name + suffix).rename(path.with_name(new_name + suffix))
        log.warning("%s. It was set aside as %s", damage, new_name)


class Journal:
    """The coordinator's durable memory of its runs.

    One thread makes changes and reads. `write` may run on another, between `seal` and its return.
    """

    def __init__(self, place: Path | Database) -> None:
        self._open = _Changes()
        self._sealed = _Changes()
        self._growth: Counter[tuple[int, str]] = Counter()
        self._writing = threading.Lock()
        self.check_fence: Callable[[], None] = lambda: None
        """For a journal in a run's folder: raises once the job has lost that run."""
        self._use(Database.open(place) if isinstance(place, Path) else place)

    def move_to(self, database: Database) -> None:
        """Go on in another database. Call it only while no run is in memory."""
        self.close()
        self._use(database)

    def _use(self, database: Database) -> None:
        self.path = database.path
        self.reader = database.reader
        self._db = database.writer
        self._last_key = database.last_key
        self._close = database.close

    def new_key(self) -> int:
        self._last_key += 1
        return self._last_key

    def put_header(self, run: int, header: RunHeader) -> None:
        self._open.headers[run] = header

    def put(self, run: int, id: str, record: Record) -> None:
        self._open.entries[run, stored.KINDS[type(record)], id] = record

    def put_steps(self, run: int, steps: Iterable[StepReport]) -> None:
        self._open.steps.extend((run, step) for step in steps)

    def get(self, run: int, kind: type[R], id: str) -> R | None:
        """Return an entry, committed or not."""
        key = (run, stored.KINDS[kind], id)
        record = self._open.entries.get(key) or self._sealed.entries.get(key)
        return record if isinstance(record, kind) else self.reader.entry(run, kind, id)

    @property
    def dirty(self) -> bool:
        return any(each.headers or each.entries or each.steps for each in (self._open, self._sealed))

    def commit(self) -> None:
        self.seal()
        self.write()

    def seal(self) -> None:
        """Fix what the next `write` holds, so that it never has half of one request's changes."""
        self._sealed.absorb(self._open)
        self._open = _Changes()

    def write(self) -> None:
        """Write what is sealed, in one transaction. After a failure it stays sealed."""
        changes = self._sealed
        headers = (
            (run, header.leader.run, header.leader.run_id, header.updated, header.model_dump_json())
            for run, header in changes.headers.items()
        )
        entries = ((*key, record.model_dump_json()) for key, record in changes.entries.items())
        try:
            with self._writing, self._db:
                self.check_fence()
                self._db.executemany(_PUT_RUN, headers)
                self._db.executemany(_PUT_ENTRY, entries)
                self._db.executemany(_PUT_STEP, ((run, *_STEP_ROW(step)) for run, step in changes.steps))
                self._keep_bounds(changes)
                self.check_fence()
        except (sqlite3.Error, RunLost, OSError) as error:
            raise JournalError(f"cannot write the journal {self.path}: {error}") from None
        self._sealed = _Changes()

    def close(self) -> None:
        """Close the database. What was not committed is lost, as in a crash."""
        with self._writing:
            self._close()

    def _keep_bounds(self, changes: _Changes) -> None:
        """Counting rows is slow, so a bound is checked at the first write and then every twentieth of it."""
        added = Counter((run, kind) for run, kind, _ in changes.entries)
        added.update((run, "step") for run, _ in changes.steps)
        for (run, kind), count in added.items():
            limit = limits.KEPT_STEPS if kind == "step" else limits.KEPT_ENTRIES
            self._growth[run, kind] = self._growth.get((run, kind), limit) + count
            if self._growth[run, kind] >= limit // 20:
                self._growth[run, kind] = 0
                if kind == "step":
                    self._thin_steps(run)
                else:
                    self._db.execute(_TRIM_ENTRIES, (run, kind, limit))
        if self._last_key > limits.KEPT_RUNS and self._last_key in changes.headers:
            self._forget_old_runs()

    def _thin_steps(self, run: int) -> None:
        query = "SELECT count(*), max(step) - min(step) FROM steps WHERE run = ?"
        count, span = self._db.execute(query, (run,)).fetchone()
        if count <= limits.KEPT_STEPS:
            return
        query = "SELECT revision, step FROM steps WHERE run = ? ORDER BY 1 DESC, 2 DESC LIMIT 1 OFFSET ?"
        revision, step = self._db.execute(query, (run, limits.KEPT_STEPS // 10)).fetchone()
        recent = {"run": run, "revision": revision, "step": step}
        for power in range(1, 63):
            width = 2**power
            revisions = width if width > span else 1  # branches are merged only as the last resort
            if span // width < limits.KEPT_STEPS and count > limits.KEPT_STEPS * 3 // 4:
                count -= self._db.execute(
                    _THIN_STEPS, recent | {"width": width, "revisions": revisions}
                ).rowcount

    def _forget_old_runs(self) -> None:
        query = "SELECT run FROM runs ORDER BY updated DESC LIMIT -1 OFFSET ?"
        old = self._db.execute(query, (limits.KEPT_RUNS,)).fetchall()
        for table in ("steps", "entries", "runs"):
            self._db.executemany(f"DELETE FROM {table} WHERE run = ?", old)
