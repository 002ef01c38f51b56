"""The folder that holds a run's checkpoints: their names, their states, and their removal."""

import contextlib
import re
from dataclasses import dataclass, field

from guard.errors import CheckpointError
from guard.records import CheckpointReport, CheckpointState
from guard_agents.checkpoints.manifest import (
    MANIFEST,
    STATE,
    Header,
    NewerFormat,
    Verdict,
    read_sealed,
    write_sealed,
)
from guard_agents.checkpoints.storage import Folder, MissingFile
from guard_agents.comm.exchange import CheckpointUnreachable

# The serial number orders checkpoints, since steps go back in a rollback and clocks differ between hosts.
NAME = re.compile(r"step-(?P<step>\d+)-rev(?P<revision>\d+)-(?P<serial>\d+)")


@dataclass
class Listing:
    reports: list[CheckpointReport] = field(default_factory=list)
    """Oldest first."""
    debris: list[str] = field(default_factory=list)
    """Folders that were never committed."""
    from_newer_release: set[str] = field(default_factory=set)


class Catalog:
    """Names, lists and removes the checkpoints in a folder, and records their states."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._last_serial = 0

    def new_name(self, step: int, revision: int) -> str:
        self._last_serial = max([self._last_serial, *self._serials().values()]) + 1
        return f"step-{step:08d}-rev{revision}-{self._last_serial:06d}"

    def scan(self) -> Listing:
        listing = Listing()
        serials = self._serials()
        for name in sorted(serials, key=serials.__getitem__):
            report, newer = self._inspect(name)
            if report is None:
                listing.debris.append(name)
                continue
            listing.reports.append(report)
            if newer:
                listing.from_newer_release.add(name)
        return listing

    def report(self, name: str) -> CheckpointReport | None:
        """None unless a checkpoint of that name is committed."""
        return self._inspect(name)[0] if NAME.fullmatch(name) else None

    def record(self, report: CheckpointReport) -> None:
        verdict = Verdict(state=report.state, reason=report.reason, seconds=report.seconds)
        write_sealed(self.folder / report.name, STATE, verdict)

    def remove(self, name: str) -> None:
        # In this order a kill leaves a whole checkpoint or debris, and never one that looks damaged.
        (self.folder / name).remove(STATE)
        (self.folder / name).remove(MANIFEST)
        self.folder.remove(name)

    def _serials(self) -> dict[str, int]:
        return {name: int(parts["serial"]) for name in self.folder.names() if (parts := NAME.fullmatch(name))}

    def _inspect(self, name: str) -> tuple[CheckpointReport | None, bool]:
        """The report, and whether a later release wrote the checkpoint."""
        parts, folder = NAME.fullmatch(name), self.folder / name
        assert parts is not None
        report = CheckpointReport(
            name=name, step=int(parts["step"]), revision=int(parts["revision"]), state=CheckpointState.WRITTEN
        )
        try:
            verdict, header = _read_records(folder)
        except CheckpointUnreachable:
            raise
        except CheckpointError as error:
            rejected = report.replace(state=CheckpointState.REJECTED, reason=str(error))
            return rejected, isinstance(error, NewerFormat)
        if header is None:
            return None, False
        if verdict is not None:
            report = report.replace(state=verdict.state, reason=verdict.reason, seconds=verdict.seconds)
        return report.replace(**header.model_dump(exclude={"version", "final"})), False


def _read_records(folder: Folder) -> tuple[Verdict | None, Header | None]:
    """No header for debris. Listings say which files exist, since a failed `open` may be a passing error."""
    for _ in range(2):  # a live run may be deleting this checkpoint
        names = folder.names()
        with contextlib.suppress(MissingFile):
            verdict = read_sealed(folder, STATE, Verdict) if STATE in names else None
            if MANIFEST in names or MANIFEST in folder.names():
                return verdict, read_sealed(folder, MANIFEST, Header)
            if verdict is None:
                return None, None
            raise CheckpointError(f"{MANIFEST} is missing")
    raise CheckpointUnreachable(f"{folder} lists files that cannot be opened")


def read_verdict(folder: Folder) -> Verdict | None:
    """None for a checkpoint that has not been read back yet."""
    return read_sealed(folder, STATE, Verdict) if STATE in folder.names() else None
