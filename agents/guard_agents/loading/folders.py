"""Folders that hold several checkpoints: a run of ours, or anyone's `epoch-3.pt` and `checkpoint-500/`."""

import os
import re
from dataclasses import dataclass

from guard.errors import CheckpointError
from guard.records import CheckpointReport, CheckpointState
from guard_agents.checkpoints.catalog import Catalog
from guard_agents.checkpoints.storage import Folder
from guard_agents.loading.formats.detect import NoCheckpoint, is_checkpoint
from guard_agents.loading.inspection import inspect_checkpoint

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pt.tar")
_COUNTER = re.compile(r"(?:step|iter|iteration|checkpoint|ckpt|epoch)[-_=]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Member:
    path: Folder
    report: CheckpointReport | None = None
    """What its run says of it, if it is ours."""

    @property
    def state(self) -> CheckpointState | None:
        return self.report.state if self.report else None


def members(folder: Folder) -> list[Member]:
    """The best first: the newest, but in a run of ours those that it found healthy before all others."""
    for place in (folder, folder / "checkpoints"):
        if reports := Catalog(place).scan().reports:
            newest_first = [Member(place / report.name, report) for report in reversed(reports)]
            return sorted(newest_first, key=lambda member: member.state is not CheckpointState.HEALTHY)
        paths = [place / name for name in place.names() if not name.startswith(".")]
        if found := [path for path in paths if _is_member(path)]:
            return [Member(path) for path in reversed(_oldest_first(found))]
    raise NoCheckpoint(f"{folder} holds no checkpoint")


def resolve(path: str | os.PathLike[str]) -> tuple[Folder, list[str]]:
    """The checkpoint at `path`, or the newest healthy one in it; and what was passed over for it."""
    if not isinstance(path, str | os.PathLike):
        raise NoCheckpoint(f"expected the path of a checkpoint, not {type(path).__name__}")
    place = Folder.at(path)
    if is_checkpoint(place):
        return place, []
    found = members(place)
    passed_over: list[str] = []
    for member in found:
        inspection = inspect_checkpoint(member.path)
        if inspection.is_side_file:
            continue
        if inspection.healthy:
            return member.path, passed_over + caveats(member, found)
        passed_over.append(f"passed over {member.path.name}: {inspection.errors[0]}")
    raise CheckpointError(f"{place} holds no healthy checkpoint; {'; '.join(passed_over[:3])}")


def caveats(chosen: Member, found: list[Member]) -> list[str]:
    if chosen.report is None:
        return []
    if chosen.state is not CheckpointState.HEALTHY:
        return [
            f"{chosen.path.name} is sound, but its run has not trained on from it long enough to trust it"
        ]
    step = chosen.report.step
    later = [m for m in found if m.report and m.state is CheckpointState.VERIFIED and m.report.step > step]
    return [f"{later[0].path.name} is newer, but still on probation; name it to use it"] if later else []


def _is_member(path: Folder) -> bool:
    kind = path.kind()
    return (
        path.name.lower().endswith(_SUFFIXES)
        if kind == "file"
        else kind == "directory" and is_checkpoint(path)
    )


def _oldest_first(paths: list[Folder]) -> list[Folder]:
    """By the numbers in their names if those are alike, since copying a folder resets its times."""

    def numbers(path: Folder) -> list[int]:
        return list(map(int, _COUNTER.findall(path.name) or re.findall(r"\d+", path.name)))

    patterns = {re.sub(r"\d+(\.\d+)?", "#", path.name.rpartition(".")[0] or path.name) for path in paths}
    if len(patterns) == 1:
        return sorted(paths, key=lambda path: (numbers(path), path.modified()))
    return sorted(paths, key=lambda path: (path.modified(), numbers(path)))
