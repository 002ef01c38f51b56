"""Reads a run's record at a start, so that no damage to it stands in the way of a resume."""

import contextlib
import logging

from guard.coordinator.history import recover_record
from guard.errors import GuardError
from guard.records import Overrides
from guard.runs.run_folder import (
    RECORD_FILE,
    STORAGE_SECONDS,
    DamagedFile,
    RunFolder,
    RunRecord,
    StorageError,
)
from guard.system.deadline import call_with_timeout

log = logging.getLogger("guard")


def read_or_recover(folder: RunFolder) -> RunRecord:
    """run.json; for a damaged or missing one, what the other copies know; else a new run's record."""
    is_damaged = False
    try:
        record = folder.read_record()
        if record:
            return record
    except DamagedFile as damage:
        folder.set_aside(RECORD_FILE, damage)
        is_damaged = True
    try:
        record = call_with_timeout(
            lambda: recover_record(folder, shared_journal=is_damaged), STORAGE_SECONDS, "the read"
        )
    except TimeoutError as error:
        raise StorageError(f"cannot read the journal in {folder.url}: {error}") from None
    if record:
        log.warning("%s/%s was rebuilt from the run's history", folder.url, RECORD_FILE)
    elif is_damaged:
        log.warning("%s has no other copy of %s: earlier remedies are forgotten", folder.url, RECORD_FILE)
    return record or RunRecord()


def peek_overrides(folder: RunFolder) -> Overrides:
    """Read the overrides on any rank, before the run is open. Trouble is left to the opening."""
    with contextlib.suppress(GuardError):
        record = folder.read_record()
        if record:
            return record.overrides
    return Overrides()
