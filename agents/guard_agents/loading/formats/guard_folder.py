"""Our own checkpoints, seen as any other."""

import functools
from collections.abc import Collection, Iterator

import torch
import torch.distributed as dist

from guard.errors import CheckpointError
from guard.records import CheckpointState
from guard_agents.checkpoints.catalog import read_state
from guard_agents.checkpoints.manifest import MANIFEST, STATE
from guard_agents.checkpoints.reader import CheckpointReader
from guard_agents.checkpoints.scalars import torch_constant
from guard_agents.checkpoints.storage import Folder
from guard_agents.loading.formats.source import LazyTensor, OpenCheckpoint, realize


class Rejected(CheckpointError):
    """The run that wrote the checkpoint found it unfit."""


def holds_guard_checkpoint(names: Collection[str]) -> bool:
    return "rank-0.json" in names or {MANIFEST, STATE} <= set(names)


def read_guard_folder(folder: Folder) -> OpenCheckpoint:
    if MANIFEST not in folder.names():
        raise CheckpointError(f"it is incomplete: {MANIFEST}, which is written last, is missing")
    reader = CheckpointReader(folder)
    record = read_state(folder)
    if record is not None and record.state is CheckpointState.REJECTED:
        raise Rejected(f"its run rejected it: {record.reason or 'no reason was recorded'}")

    @functools.cache
    def lazy(key: str) -> LazyTensor:
        stored = reader.manifest.tensors[key]

        def stream() -> Iterator[torch.Tensor]:
            return (reader.tensor(key, chunk.region) for chunk in stored.chunks)

        dtype = torch_constant(stored.dtype, torch.dtype)
        excused = key.startswith("models.") and not stored.must_be_finite
        return LazyTensor(dtype, stored.shape, lambda: reader.tensor(key), stream, excused)

    same_world = (
        dist.is_available() and dist.is_initialized() and dist.get_world_size() == len(reader.manifest.trees)
    )
    tree = reader.decode(dist.get_rank() if same_world else 0, None, lambda key, *_: lazy(key), realize)
    source = OpenCheckpoint("training-guard", tree, reader.verify, unwrapped=True)
    for name, mask in tree.pop("masks", {}).items():
        for model in tree["models"]:
            if name.startswith(f"{model}/"):
                source.masks.setdefault(f"models.{model}", {})[name.removeprefix(f"{model}/")] = mask
    for section in ("masters", "run"):
        tree.pop(section, None)
    own = sorted(key for key in reader.manifest.tensors if key.startswith("models.") and "@" in key)
    if own and not same_world:
        example = own[0].partition("@")[0]
        source.warnings.append(
            f"the ranks held different values of tensors such as {example}; these are rank 0's"
        )
    return source
