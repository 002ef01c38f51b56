"""`guard.attach`."""

import importlib
import os
import weakref
from typing import Any

from guard.config import ConfigSource, load_config
from guard.errors import UsageError
from guard_agents.frontends.run import Run, note_call_by_script
from guard_agents.frontends.saving import watch_saves
from guard_agents.frontends.trainers.attached_run import AttachedRun

_FRONT_ENDS = {"transformers": "huggingface", "lightning": "lightning", "pytorch_lightning": "lightning"}
_attached: weakref.WeakSet[Any] = weakref.WeakSet()


def attach(
    trainer: Any,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    config: ConfigSource = None,
) -> Run:
    """Guard a Hugging Face or Lightning `Trainer`, and then call `train()` or `fit()` as usual.

    Every rank calls this. `name`, `dir` and `config` are those of `guard.watch`. When no remedy is left,
    `train()` or `fit()` raises `guard.Halted`.
    """
    note_call_by_script()
    load_config(config)  # a wrong key is told now, and not after the data has been prepared
    return attach_run(trainer, AttachedRun(name, dir, config))


def attach_run(trainer: Any, run: AttachedRun) -> Run:
    libraries = [
        kind.__module__.partition(".")[0] for kind in type(trainer).__mro__ if kind.__name__ == "Trainer"
    ]
    library = next((library for library in libraries if library in _FRONT_ENDS), None)
    if library is None:
        raise UsageError(
            f"guard.attach takes a Hugging Face or Lightning Trainer, not {type(trainer).__name__}: "
            "for a loop of your own, use guard.watch"
        )
    if trainer in _attached:
        raise UsageError("this trainer is under guard already")
    importlib.import_module(f"guard_agents.frontends.{_FRONT_ENDS[library]}.attach").attach(trainer, run)
    _attached.add(trainer)
    watch_saves()
    return run
