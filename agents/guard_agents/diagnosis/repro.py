"""Saves what it takes to run a failed step again, in a file that `torch.load` reads with `weights_only`."""

import io
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from guard.config.schema import ReproConfig
from guard.deadline import call_with_timeout
from guard.records import Incident
from guard.run_folder import RunFolder
from guard_agents.comm.collective import collective
from guard_agents.data.batch import Batch
from guard_agents.restore.storage_tier import StorageTier
from guard_agents.step.progress import Progress
from guard_agents.step.undo import Undo
from guard_agents.tensors.shards import local
from guard_agents.tensors.trees import tensors_in

log = logging.getLogger("guard")

REPRO_VERSION = 1
_PATIENCE_SECONDS = 2.0


class ReproWriter:
    """Keeps a failed step's batch, generators and settings in the run's folder."""

    def __init__(
        self,
        folder: RunFolder,
        config: ReproConfig,
        storage: StorageTier,
        undo: Undo,
        progress: Progress,
        rank: int,
    ) -> None:
        self._folder = folder
        self._config = config
        self._storage = storage
        self._undo = undo
        self._progress = progress
        self._rank = rank

    @collective
    def save(self, incident: Incident, batch: Batch) -> None:
        """Never fails the run, nor holds it up for long."""
        overrides, rng = self._progress.overrides, self._undo.rng
        older = [point.name for point in self._storage.points(overrides) if point.step <= incident.step]
        if self._rank != (incident.rank or 0) or not self._config.max_size or self._storage.is_stalled:
            return
        content = {
            "version": REPRO_VERSION,
            "incident": incident.model_dump(mode="json"),
            "settings": overrides.settings_at(incident.step).model_dump(mode="json"),
            "checkpoint": next(iter(older), None),
            "rng": {**rng._asdict(), "numpy": _plain(rng.numpy)},
        }
        try:
            size = sum(tensor.numel() * tensor.element_size() for _, tensor in tensors_in(batch.pristine))
            data = (
                _plain(batch.pristine) if self._config.include_data and size < self._config.max_size else None
            )
            name = f"repro/step-{incident.step}-{incident.id}.pt"
            call_with_timeout(partial(self._write, name, content, data), _PATIENCE_SECONDS, "writing it")
        except Exception as error:  # each fsspec backend has errors of its own
            log.warning("could not save a reproduction of step %d: %s", incident.step, error)

    def _write(self, name: str, content: dict[str, Any], data: Any) -> None:
        """The batch is left out if there is no room for it."""
        files, place = self._folder.fs, f"{self._folder.path}/repro"
        room = self._config.max_size - (files.du(place) if files.exists(place) else 0)
        for batch in (data, None):
            torch.save({**content, "batch": batch}, file := io.BytesIO())
            if file.tell() <= room:
                self._folder.write_file(name, file.getvalue())
                return


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return local(value).detach().to("cpu", copy=True)  # a view would bring the whole dataset along
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if type(value) in (int, float, bool, str, type(None)):
        return value
    return _plain(value.tolist()) if hasattr(value, "tolist") else f"<{type(value).__name__}>"
