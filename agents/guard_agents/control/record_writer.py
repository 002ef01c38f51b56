"""Keeps the run folder's copy of the record current, without making the step wait for storage."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

from guard.run_folder import RunFolder, RunRecord

log = logging.getLogger("guard")


class RecordWriter:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._writer: ThreadPoolExecutor | None = None
        self._lock = threading.Lock()
        self._unwritten: RunRecord | None = None

    def write(self, record: RunRecord) -> None:
        with self._lock:
            self._unwritten = record
        self.catch_up()

    def catch_up(self) -> None:
        """Also after a write that failed."""
        if self._unwritten is not None:
            self._writer = self._writer or ThreadPoolExecutor(1, thread_name_prefix="guard-record")
            self._writer.submit(self._write_latest)

    def flush(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.shutdown()
        self._write_latest()

    def _write_latest(self) -> None:
        if (record := self._unwritten) is None:
            return
        try:
            self._folder.write_record(record)
        except Exception as error:  # each fsspec backend has errors of its own
            log.warning("cannot write the run's record in %s: %s", self._folder.url, error)
            return
        with self._lock:
            self._unwritten = None if self._unwritten is record else self._unwritten
