"""Commits the journal off the event loop. Requests that arrive during one write share the next."""

import asyncio
import logging
import queue
import threading

from guard.coordinator.journal import Journal

log = logging.getLogger(__name__)


class Committer:
    """Group commit: one thread writes the journal for all requests that wait."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._loop = asyncio.get_running_loop()
        self._next: list[asyncio.Future[None]] = []
        self._writing = False
        self.failing = False
        # Not an executor, which stops taking work before the exit handlers send a job's last reports.
        self._jobs: queue.SimpleQueue[list[asyncio.Future[None]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="guard-journal", daemon=True).start()

    async def commit(self) -> None:
        """Return once every change made so far is on disk."""
        if self._journal.dirty or self._writing:  # the write under way may hold the latest change
            done = self._loop.create_future()
            self._next.append(done)
            self._begin()
            await done

    def close(self) -> None:
        self._jobs.put(None)

    def _begin(self) -> None:
        if self._next and not self._writing:
            self._journal.seal()
            self._jobs.put(self._next)
            self._next = []
            self._writing = True

    def _write(self) -> None:
        while (waiting := self._jobs.get()) is not None:
            failure = None
            try:
                self._journal.write()
            except Exception as error:
                failure = error
            self._loop.call_soon_threadsafe(self._finish, waiting, failure)

    def _finish(self, waiting: list[asyncio.Future[None]], failure: Exception | None) -> None:
        if failure and not self.failing:
            log.warning("%s; until it can be written, jobs decide for themselves", failure)
        self.failing = failure is not None
        self._writing = False
        for done in waiting:
            if done.cancelled():
                continue
            if failure:
                done.set_exception(type(failure)(*failure.args))
            else:
                done.set_result(None)
        self._begin()
