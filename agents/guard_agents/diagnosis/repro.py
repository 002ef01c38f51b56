"""Saves what it takes to run a failed step again, in a file that `torch.load` reads with `weights_only`."""

import io
import logging
from collections.abc import Mapping
from typing import Any

import torch

from guard.config.schema import ReproConfig
from guard.records import Incident, Settings
from guard.run_folder import RunFolder
from guard_agents.tensors.rng import RngState
from guard_agents.tensors.shards import local
from guard_agents.tensors.trees import tensors_in

log = logging.getLogger("guard")

REPRO_VERSION = 1


def save_repro(
    folder: RunFolder,
    config: ReproConfig,
    incident: Incident,
    *,
    batch: Any,
    rng: RngState,
    settings: Settings,
    checkpoint: str | None,
) -> None:
    """Never fails the run. The batch is left out if it does not fit, or is not wanted."""
    try:
        used = folder.fs.du(f"{folder.path}/repro") if folder.fs.exists(f"{folder.path}/repro") else 0
        room = config.max_size - used
        fits = sum(tensor.numel() * tensor.element_size() for _, tensor in tensors_in(batch)) < room
        content = {
            "version": REPRO_VERSION,
            "incident": incident.model_dump(mode="json"),
            "settings": settings.model_dump(mode="json"),
            "checkpoint": checkpoint,
            "rng": {
                "cpu": rng.cpu,
                "accelerator": rng.accelerator,
                "python": rng.python,
                "numpy": _plain(rng.numpy),
            },
        }
        for data in ([_plain(batch)] if config.include_data and fits else []) + [None]:
            torch.save({**content, "batch": data}, file := io.BytesIO())
            if file.tell() <= room:
                folder.write_file(f"repro/step-{incident.step}-{incident.id}.pt", file.getvalue())
                return
    except Exception as error:  # each fsspec backend has errors of its own
        log.warning("could not save a reproduction of step %d: %s", incident.step, error)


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
