"""Folders that hold several checkpoints: a run of ours, or anyone's `epoch-3.pt` and `checkpoint-500/`."""

import os
import re
import zipfile
from dataclasses import dataclass, replace

from guard.errors import CheckpointError
from guard.records import CheckpointReport, CheckpointState
from guard_agents.checkpoints.catalog import Catalog
from guard_agents.checkpoints.storage import Folder
from guard_agents.loading.formats.deepspeed_folder import holds_deepspeed_checkpoint, latest_tag
from guard_agents.loading.formats.detect import is_checkpoint
from guard_agents.loading.formats.source import NoCheckpoint, NotUnderstood
from guard_agents.loading.inspection import inspect_checkpoint

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pt.tar", ".keras")
_USABLE = (CheckpointState.VERIFIED, CheckpointState.HEALTHY)
_COUNTER = re.compile(r"(?:step|iter|iteration|checkpoint|ckpt|epoch)[-_=]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Candidate:
    """One of the checkpoints in a folder."""

    path: Folder
    report: CheckpointReport | None = None
    """What its run says of it, if it is ours."""
    ends_the_run: bool = False
    """Its run saved it on the way out, and has saved no usable one since."""
    caveat: str | None = None

    @property
    def state(self) -> CheckpointState | None:
        return self.report.state if self.report else None


def candidates(folder: Folder) -> list[Candidate]:
    """The best first: the newest; but in a run of ours the one that it ended in, then the healthy ones."""
    for place in (folder, folder / "checkpoints"):
        if (listing := Catalog(place).scan()).reports:
            reports = listing.reports[::-1]
            last = next((each.name for each in reports if each.state in _USABLE), None)
            ours = [
                Candidate(place / each.name, each, each.name in listing.final & {last}) for each in reports
            ]
            return sorted(
                ours, key=lambda each: (not each.ends_the_run, each.state is not CheckpointState.HEALTHY)
            )
        paths = [place / name for name in place.names() if not name.startswith(".")]
        if found := [path for path in paths if _is_candidate(path)]:
            return _latest_first(place, [Candidate(path) for path in reversed(_oldest_first(found))])
    if found := _in_step_folders(folder):
        return [Candidate(path) for path in reversed(found)]
    raise NoCheckpoint(f"{folder} holds no checkpoint")


def _in_step_folders(folder: Folder) -> list[Folder]:
    """Return those one level down, oldest first, as in litgpt's `step-00000500/lit_model.pth`."""
    names = [name for name in folder.names() if not name.startswith(".")]
    if not any(map(_COUNTER.fullmatch, names)):
        return []
    steps = [folder / name for name in names if (folder / name).kind() == "directory"]
    paths = [step / name for step in _oldest_first(steps) for name in step.names()]
    return list(filter(_is_candidate, paths))


def resolve(path: str | os.PathLike[str]) -> tuple[Folder, list[str]]:
    """The checkpoint at `path`, or the best sound one in it; and what was passed over for it."""
    if not isinstance(path, str | os.PathLike):
        raise NoCheckpoint(f"expected the path of a checkpoint, not {type(path).__name__}")
    place = Folder.at(path)
    if is_checkpoint(place):
        return place, []
    found = candidates(place)
    passed_over: list[str] = []
    only_checkable: list[Folder] = []
    for candidate in found:
        try:
            inspection = inspect_checkpoint(candidate.path)
        except (NoCheckpoint, NotUnderstood) as problem:
            passed_over.append(f"passed over {candidate.path.name}: {problem}")
            continue
        if inspection.is_side_file:
            continue
        obstacles = [finding for finding in inspection.findings if finding.code == "check_only"]
        if inspection.healthy and not obstacles:
            return candidate.path, passed_over + caveats(candidate, found)
        if inspection.healthy:
            only_checkable.append(candidate.path)
        passed_over.append(f"passed over {candidate.path.name}: {(inspection.errors or obstacles)[0]}")
    if only_checkable:  # whoever opens it says why it cannot be loaded
        return only_checkable[0], []
    raise CheckpointError(f"{place} holds no healthy checkpoint; {'; '.join(passed_over[:3])}")


def caveats(chosen: Candidate, found: list[Candidate]) -> list[str]:
    if chosen.report is None:
        return [chosen.caveat] if chosen.caveat else []
    if chosen.state is not CheckpointState.HEALTHY and chosen.ends_the_run:
        return [f"{chosen.path.name} is the state in which its run ended; no training has followed it yet"]
    if chosen.state is not CheckpointState.HEALTHY:
        return [
            f"{chosen.path.name} is sound, but its run has not trained on from it long enough to trust it"
        ]
    step = chosen.report.step
    later = [m for m in found if m.report and m.state is CheckpointState.VERIFIED and m.report.step > step]
    return (
        [f"{later[0].path.name} is newer, but not yet known to be healthy; name it to use it"]
        if later
        else []
    )


def _latest_first(folder: Folder, found: list[Candidate]) -> list[Candidate]:
    """DeepSpeed names its newest checkpoint in a file, and its tags need not count upwards."""
    tag = latest_tag(folder, folder.names())
    if tag is None:
        return found
    if any(each.path.name == tag for each in found):
        return sorted(found, key=lambda each: each.path.name != tag)
    if not holds_deepspeed_checkpoint(found[0].path.names()):
        return found
    return [replace(each, caveat=f"its file `latest` names {tag!r:.100}, which is missing") for each in found]


def _is_candidate(path: Folder) -> bool:
    kind, name = path.kind(), path.name.lower()
    if kind != "file":
        return kind == "directory" and is_checkpoint(path)
    return name.endswith(_SUFFIXES) or (name.endswith(".zip") and _holds_checkpoint_files(path))


def _holds_checkpoint_files(archive: Folder) -> bool:
    """Tell a library's checkpoint from a zip of code or data, by the names in it alone."""
    with archive.parent.open(archive.name) as file:
        try:
            names = zipfile.ZipFile(file).namelist()
        except zipfile.BadZipFile:  # it may be a checkpoint that was cut short
            return True
    return any(name.lower().endswith((*_SUFFIXES, ".h5", "/data.pkl")) for name in names)


def _oldest_first(paths: list[Folder]) -> list[Folder]:
    """By the numbers in their names if those are alike, since copying a folder resets its times."""

    def numbers(path: Folder) -> list[int]:
        return list(map(int, _COUNTER.findall(path.name) or re.findall(r"\d+", path.name)))

    patterns = {re.sub(r"\d+(\.\d+)?", "#", path.name.rpartition(".")[0] or path.name) for path in paths}
    if len(patterns) == 1:
        return sorted(paths, key=lambda path: (numbers(path), path.modified()))
    return sorted(paths, key=lambda path: (path.modified(), numbers(path)))
