"""Stores frozen tensors once for all of a run's checkpoints, in files that are named for their content."""

from collections.abc import Sequence

from guard_agents.checkpoints import dcp_files
from guard_agents.checkpoints.flat_state import HeldTensor, digest_of
from guard_agents.checkpoints.manifest import FROZEN, FROZEN_SUFFIX
from guard_agents.checkpoints.storage import Folder

_OWN_FILE_BYTES = 1 << 20


def is_packed(held: HeldTensor) -> bool:
    """Whether it is frozen, and so small that it shares a file with others."""
    return held.frozen and held.values.nbytes < _OWN_FILE_BYTES


class FrozenFile:
    """Some tensors, and the file that holds them or would."""

    def __init__(self, checkpoint: Folder, tensors: Sequence[HeldTensor]) -> None:
        self._checkpoint, self._folder = checkpoint, checkpoint.parent / FROZEN
        self._values = [each.values for each in tensors]
        measured = {
            each.id: extent
            for each, extent in zip(tensors, dcp_files.measure_tensors(self._values), strict=True)
        }
        # The ids are part of the name, so that two ranks never write one file.
        self.name = (
            digest_of([(identity, each.sha256) for identity, each in measured.items()]) + FROZEN_SUFFIX
        )
        self.extents = {identity: each.replace(file=self.name) for identity, each in measured.items()}

    def store(self) -> int:
        """Returns the bytes that had to be written. With a link to it, the checkpoint can be copied alone."""
        written = 0 if (self._folder / self.name).kind() == "file" else self.write()
        self._checkpoint.link(self.name, self._folder)
        return written

    def write(self) -> int:
        """In place, so that it repairs every checkpoint that has a link to a damaged one."""
        return sum(extent.length for extent in dcp_files.write_tensors(self._folder, self.name, self._values))


def frozen_files(checkpoint: Folder, tensors: Sequence[HeldTensor]) -> list[FrozenFile]:
    groups = [[each] for each in tensors if each.frozen and not is_packed(each)]
    groups.append([each for each in tensors if is_packed(each)])
    return [FrozenFile(checkpoint, group) for group in groups if group]
