"""The script's own `torch.save`: atomic, checked, and never the end of its last good file."""

import contextlib
import io
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from guard.errors import CheckpointError
from guard.records import Kind
from guard_agents.checkpoints.disk_budget import DISK, OwnFile, Worth, is_out_of_room, room_for
from guard_agents.checkpoints.retention import needed
from guard_agents.engine.controls import Controls
from guard_agents.frontends.saving import least_size_of, tensors_saved
from guard_agents.model.watched import Watched
from guard_agents.tensors.infinities import is_meant, worst_value
from guard_agents.tensors.norms import is_finite
from guard_agents.tensors.shards import address_of
from guard_agents.tensors.trees import tensors_in


class _Version(NamedTuple):
    """What the script saved at one step, kept for when it has overwritten that."""

    step: int
    link: Path


class _File:
    """A path that the script has saved a model to."""

    def __init__(self) -> None:
        self.step = -1
        """Of the save that is there now. What was there before the run counts as good."""
        self.identity: tuple[int, int] | None = None
        self.earlier: list[_Version] = []

    def versions(self) -> list[_Version]:
        """Return the earlier versions that have not given way on a full disk, oldest first."""
        return [version for version in self.earlier if version.link.exists()]


class ScriptCheckpoints:
    """A divergence is seen only some time after it began, so overwritten files are kept until it cannot be.

    They are hard links, which cost no copying. Nothing here is a collective, since one rank may save alone.
    """

    def __init__(self, controls: Controls, watched: Watched, run_folder: Path | None) -> None:
        self._controls = controls
        self._watched = watched
        self._run_folder = run_folder
        self._files: dict[Path, _File] = {}
        self._folders: dict[Path, Path] = {}
        self._links = 0
        self._rolled_back_at = 0
        self._tidy_up = weakref.finalize(self, _remove_folders, self._folders, os.getpid())
        self._tidy_up.atexit = False
        self._rejected: set[Path] = set()
        DISK.add(self)

    def own_files(self) -> list[OwnFile]:
        """Return the rejected files, and the overwritten versions with the oldest and best proven last."""
        files = [
            OwnFile(path, Worth.SURPLUS, f"the rejected file {path}", path.unlink)
            for path in set(self._rejected)
        ]
        for path, file in list(self._files.items()):
            for version in reversed(file.earlier):
                description = f"earlier versions of {path}, which it had kept for a rollback"
                files.append(OwnFile(version.link, Worth.WAY_BACK, description, version.link.unlink))
        return files

    def save(self, value: Any, target: Any, write: Callable[[Any], None]) -> None:
        """`target` is what the script gave `torch.save`, and `write` saves `value` to such a thing."""
        is_open = isinstance(target, io.BufferedWriter) and isinstance(target.name, str) and target.seekable()
        path = _replaceable(target.name if is_open and not target.tell() else target)
        weights: dict[str, torch.Tensor] = {}
        bad = None
        with contextlib.suppress(Exception):  # what we cannot look into is saved all the same
            weights = self._weights_in(value) if path is not None else {}
            bad = self._first_bad(weights)
        if path is None or (is_open and not weights):
            write(target)
        elif not weights:
            _write_atomically(path, value, write)
        elif bad is not None:
            self._save_bad(path, target if is_open else None, value, write, bad)
        else:
            file = self._files.setdefault(path, _File())
            if is_open:
                self._save_to_open_file(path, file, target, write)
            else:
                _write_atomically(path, value, write, lambda: self._keep(path, file))
            file.step, file.identity = self._controls.index, _identity(path)

    def _save_to_open_file(self, path: Path, file: _File, stream: Any, write: Callable[[Any], None]) -> None:
        """Opening it has destroyed what was there, so each such save is copied ahead of the next."""
        write(stream)
        stream.flush()
        with contextlib.suppress(OSError):
            if DISK.keep_free(path, path.stat().st_size):
                self._add(file, _Version(self._controls.index, _copied(path, self._new_place(path))))

    def _save_bad(
        self, path: Path, stream: Any, value: Any, write: Callable[[Any], None], tensor: str
    ) -> None:
        text = f"what the script saved to {path} is not finite in {tensor}"
        earlier = self._files.get(path, _File()).versions()
        if stream is not None and earlier:
            with earlier[-1].link.open("rb") as good:
                shutil.copyfileobj(good, stream)
        elif stream is not None or not path.exists():
            self._warn(path, text)
            write(stream or path)
            return
        rejected = _beside(path, "rejected")
        try:
            write(rejected)
        except Exception as error:
            is_full = is_out_of_room(error, rejected)
            rejected.unlink(missing_ok=True)
            if not is_full:
                raise
            self._warn(path, f"{text}, so the earlier file is kept. The disk has no room for the new one too")
            return
        self._rejected.add(rejected)
        self._warn(path, f"{text}, so it went to {rejected.name} and the earlier file is kept")

    def roll_back(self) -> None:
        """Put back the files from before the fault's onset. What they displace is kept beside them."""
        # The script went on from sound weights after the last rollback, so no later fault reaches further.
        onset = max(self._controls.onset, self._rolled_back_at)
        self._rolled_back_at = self._controls.index
        for path, file in self._saved_after(onset):
            good = self._newest_before(file, onset)
            if not self._controls.may_be_spoilt(file.step):
                continue
            text = f"{path} was saved at step {file.step}, after the fault began"
            if good is not None:
                rejected = _beside(path, "rejected")
                path.replace(rejected)
                self._rejected.add(rejected)
                good.link.replace(path)
                file.step, file.identity = good.step, _identity(path)
                text += f". It is now {rejected.name}, and the file that it had replaced is back in its place"
            self._drop(file, keep=[each for each in file.earlier if good and each.step < good.step])
            self._warn(path, text)

    def close(self) -> None:
        since = self._controls.high_since
        if since is not None:
            self._keep_those_before_rise(since)
        self._files.clear()
        self._tidy_up()

    def _keep_those_before_rise(self, onset: int) -> None:
        for path, file in self._saved_after(onset):
            good = self._newest_before(file, onset)
            if good is not None and self._controls.may_have_risen(onset, file.step):
                target = _beside(path, "last-good")
                good.link.replace(target)
                self._warn(
                    path, f"{path} was saved in a rise of the loss, so {target.name} keeps the one before"
                )

    def _weights_in(self, value: Any) -> dict[str, torch.Tensor]:
        """Tensors in the shapes of the model's. Others, such as metrics, may well hold NaN."""
        shapes = {each.shape for each in self._watched.parameters.values()}
        return {name or "it": tensor for name, tensor in tensors_saved(value) if tensor.shape in shapes}

    def _first_bad(self, weights: dict[str, torch.Tensor]) -> str | None:
        """Return the name of a non-finite weight or moment. A metric may have a weight's shape by chance."""
        bad = [name for name, tensor in weights.items() if _is_bad(tensor)]
        if not bad:
            return None
        watched = self._watched
        states = [list(optimizer.state.values()) for optimizer in watched.optimizers.values()]
        live = {
            address_of(tensor) for _, tensor in tensors_in([watched.parameters, watched.buffers(), states])
        }
        trained = {weight.shape for weight in watched.parameters.values() if weight.requires_grad}
        for name in bad:
            beside = [tensor for other, tensor in weights.items() if _holder(other) == _holder(name)]
            if any(address_of(tensor) in live for tensor in beside):
                is_of_the_model = address_of(weights[name]) in live
            else:  # they are copies, as an average's are
                is_of_the_model = 2 * len(trained & {tensor.shape for tensor in beside}) > len(trained)
            if is_of_the_model:
                return name
        return None

    def _keep(self, path: Path, file: _File) -> None:
        with contextlib.suppress(OSError):  # there is no file yet, or its file system has no hard links
            (link := self._new_place(path)).hardlink_to(path)
            self._add(file, _Version(file.step if file.identity == _identity(path) else -1, link))

    def _add(self, file: _File, version: _Version) -> None:
        file.earlier = [*file.versions(), version]
        settled = sum(each.step <= self._controls.settled_before for each in file.earlier)
        self._drop(file, keep=needed(file.earlier[:settled], file.earlier[settled:]))

    def _new_place(self, path: Path) -> Path:
        """In the run's folder, where no script that lists its checkpoints looks, if a link can go there."""
        device, run = path.stat().st_dev, self._run_folder
        home = run if run is not None and run.stat().st_dev == device else path.parent
        if home not in self._folders:
            self._folders[home] = Path(tempfile.mkdtemp(prefix=".guard-", dir=home))
        self._links += 1
        return self._folders[home] / str(self._links)

    def _saved_after(self, step: int) -> list[tuple[Path, _File]]:
        files = self._files.items()
        return [(path, file) for path, file in files if file.step > step and file.identity == _identity(path)]

    def _newest_before(self, file: _File, step: int) -> _Version | None:
        return next((each for each in reversed(file.versions()) if each.step <= step), None)

    def _drop(self, file: _File, keep: list[_Version]) -> None:
        for version in set(file.earlier).difference(keep):
            version.link.unlink(missing_ok=True)
        file.earlier = keep

    def _warn(self, path: Path, text: str) -> None:
        self._controls.warn_alone(Kind.CHECKPOINT_DAMAGED, text, topic=f"{path} {self._controls.index}")


def _replaceable(target: Any) -> Path | None:
    """None for a stream, a device, or a folder that takes no second file."""
    if not isinstance(target, str | os.PathLike):
        return None
    path = Path(os.fsdecode(target)).resolve()
    is_plain = (path.is_file() and os.access(path, os.W_OK)) or not path.exists()
    return path if is_plain and os.access(path.parent, os.W_OK) and not path.is_mount() else None


def _write_atomically(
    path: Path, value: Any, write: Callable[[Path], None], before_replacing: Callable[[], None] = lambda: None
) -> None:
    """Write a draft and rename it. Where the disk has no room for two, write in place as the script would."""
    try:
        drafts = tempfile.TemporaryDirectory(prefix=".guard-", dir=path.parent, ignore_cleanup_errors=True)
    except OSError:
        write(path)
        return
    with drafts as folder:
        draft = Path(folder, path.name)  # `torch.save` writes the file's name into the archive
        if _write_draft(draft, path, value, write):
            _check(draft, path)
            with contextlib.suppress(OSError):  # there is no file yet, or its file system has no modes
                shutil.copymode(path, draft)
            before_replacing()
            try:
                draft.replace(path)
            except OSError:  # as for a file that is mounted into a container
                shutil.copyfile(draft, path)
            return
    write(path)


def _write_draft(draft: Path, path: Path, value: Any, write: Callable[[Path], None]) -> bool:
    """Return False if there is room only in the place of the old file. If not even there, that is kept."""
    try:
        DISK.save(draft, lambda: write(draft), lambda: least_size_of(value), Worth.WAY_BACK)
    except Exception as error:
        if not (is_out_of_room(error, draft) and path.exists()):
            raise
        if room_for(draft) + path.stat().st_size < least_size_of(value):
            raise
        return False
    return True


def _copied(source: Path, target: Path) -> Path:
    try:
        shutil.copy(source, target)
    except OSError:
        target.unlink(missing_ok=True)
        raise
    return target


def _check(draft: Path, path: Path) -> None:
    with draft.open("rb") as file:
        with contextlib.suppress(OSError):  # some mounted buckets refuse it
            os.fsync(file.fileno())
        if zipfile.is_zipfile(file) and torch.serialization.get_crc32_options():
            with zipfile.ZipFile(file) as archive:
                if (member := archive.testzip()) is not None:
                    raise CheckpointError(
                        f"{path} is left as it was: the new {member} did not read back whole"
                    )


def _holder(name: str) -> str:
    """Return the place of the dict or list that holds the tensor at this place."""
    return name.rpartition("[")[0]


def _is_bad(tensor: torch.Tensor) -> bool:
    return not is_finite(tensor) and not is_meant(worst_value(tensor), given=True)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


def _beside(path: Path, word: str) -> Path:
    return path.with_name(f"{path.name}.{word}")  # which no pattern such as `*.pt` takes for a checkpoint


def _remove_folders(folders: dict[Path, Path], pid: int) -> None:
    for folder in folders.values() if pid == os.getpid() else ():
        shutil.rmtree(folder, ignore_errors=True)
