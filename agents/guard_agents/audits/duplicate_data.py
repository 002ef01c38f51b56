"""Data-parallel ranks that all train on the same batches."""

import zlib
from functools import partial
from typing import Any

from guard.records import Incident, Kind
from guard_agents.audits.audit import Audit
from guard_agents.audits.finding import warning
from guard_agents.audits.taps import Taps
from guard_agents.model.watched import Watched
from guard_agents.step.pending import ddp_wrappers
from guard_agents.tensors.fingerprint import fingerprints
from guard_agents.tensors.shards import is_sharded
from guard_agents.tensors.trees import tensors_in

_MOST_TENSORS = 16
_FEWEST_ELEMENTS = 8
"""Less may be a counter or a seed, from which each rank makes data of its own."""


class DuplicateData(Audit):
    """It compares what the model is given, since a step may take its own slice of a common batch."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._steps: list[list[int]] = []

    def listen(self, taps: Taps) -> None:
        self._steps.append([])
        taps.on_models(partial(self.safely, self._note_inputs))

    def summary(self) -> list[int]:
        return [zlib.crc32(repr(prints).encode()) for prints in self._steps if prints]

    def conclude(self, summaries: list[Any], step: int, explained: set[Kind]) -> list[Incident]:
        first = summaries[0]
        varies = len(set(first)) > 1  # else it is a grid or a fixed code, and the targets are the data
        if Kind.DUPLICATE_DATA in explained or not varies or any(each != first for each in summaries):
            return []
        if not self._averages_gradients():  # tensor and pipeline ranks rightly share a batch
            return []
        text = f"all {len(summaries)} ranks gave the model the same batches in every step that was sampled"
        advice = "Unless that is intended, give the loader a `DistributedSampler`, or shard the data by rank"
        return [warning(step, Kind.DUPLICATE_DATA, text, advice)]

    def close(self) -> None:
        self._steps = []

    def _note_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        inputs = [each for _, each in tensors_in((args[1:], kwargs)) if each.numel() >= _FEWEST_ELEMENTS]
        self._steps[-1] += fingerprints(inputs[: max(0, _MOST_TENSORS - len(self._steps[-1]))])

    def _averages_gradients(self) -> bool:
        shards: list[Any] = [p for each in self._watched.sharded_modules() for p in each.parameters()]
        if any(is_sharded(each) and each.device_mesh.size(0) > 1 for each in shards):
            return True
        return any(wrapper.process_group.size() > 1 for wrapper in ddp_wrappers(self._watched))
