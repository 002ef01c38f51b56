"""The files of one checkpoint. No byte of them is given out before its checksum has been verified."""

import contextlib
from collections.abc import Iterable

from guard.errors import CheckpointError
from guard_agents.checkpoints.manifest import FROZEN, Extent
from guard_agents.checkpoints.storage import Folder, MissingFile
from guard_agents.comm.exchange import CheckpointUnreachable


class FrozenFileMissing(CheckpointError):
    """The checkpoint itself may be sound."""


class CheckpointFiles:
    """Reads extents from a checkpoint's folder, or from the files that it shares with others."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.verified: set[Extent] = set()
        self._sizes: dict[str, int] = {}
        self._places: dict[str, Folder] = {}
        """Of the files that have the right size."""

    def expect(self, extents: Iterable[Extent]) -> None:
        """For a file with several extents, so that its size is known."""
        for extent in extents:
            self._sizes[extent.file] = max(self._sizes.get(extent.file, 0), extent.start + extent.length)

    def read(self, extent: Extent) -> bytes:
        if extent.file not in self._places:
            place, size = self._find(extent)
            expected = self._sizes.get(extent.file, extent.start + extent.length)
            if size != expected:
                problem = "truncated" if size < expected else "damaged"
                raise CheckpointError(f"{extent.file} is {problem}: it has {size} bytes, not {expected}")
            self._places[extent.file] = place
        content = extent.read(self._places[extent.file])
        self.verified.add(extent)
        return content

    def _find(self, extent: Extent) -> tuple[Folder, int]:
        if not extent.is_frozen:
            return self.folder, self.folder.size(extent.file)
        places = self.folder, self.folder.parent / FROZEN
        for place in places:
            with contextlib.suppress(MissingFile):
                return place, place.size(extent.file)
        own, shared = (place.names() for place in places)
        if not own or extent.file in own + shared:
            raise CheckpointUnreachable(f"cannot find {places[1] / extent.file}")
        raise FrozenFileMissing(
            f"{extent.file} is missing. It holds frozen weights, and belongs in the folder "
            f"`{FROZEN}` beside the checkpoint: copy that folder along with it"
        )
