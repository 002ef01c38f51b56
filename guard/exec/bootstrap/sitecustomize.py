"""Python imports this at start-up in every process of a guarded command. It only waits for torch's import.

It may find itself in a Python of any version, and in one that lacks the guard.
"""

import contextlib
import importlib
import os
import sys

_INSTALLERS = {
    "torch": ("frontends.unedited.hooks", "install"),
    "deepspeed.runtime.engine": ("adapters.deepspeed.hooks", "install"),
    "fastai.optimizer": ("adapters.fastai", "install"),
    "fastai.callback.schedule": ("adapters.fastai", "install_search"),
    "keras": ("adapters.keras", "install"),
    "torch_lr_finder": ("adapters.torch_lr_finder", "install"),
    "transformers.trainer": ("frontends.unedited.trainers", "install_huggingface"),
    "lightning.pytorch.trainer.trainer": ("frontends.unedited.trainers", "install_lightning"),
    "pytorch_lightning.trainer.trainer": ("frontends.unedited.trainers", "install_lightning"),
    "torch.utils.tensorboard.writer": ("trackers.logged_scalars", "install"),
    "tensorboardX.writer": ("trackers.logged_scalars", "install"),
    "wandb.sdk.wandb_run": ("trackers.logged_scalars", "install"),
    "mlflow.tracking.client": ("trackers.logged_scalars", "install"),
}


def _install(module: object) -> None:
    home, function = _INSTALLERS[vars(module)["__name__"]]
    try:
        getattr(importlib.import_module(f"guard_agents.{home}"), function)(module)
    except Exception as error:
        sys.stderr.write(f"guard: {sys.executable} goes on unguarded: {error!r}\n")


def _import_the_users_own() -> None:
    """The one that this file hides. The import system then takes it for this one."""
    here = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


with contextlib.suppress(ImportError):
    from wrapt import register_post_import_hook

    for _name in _INSTALLERS:
        register_post_import_hook(_install, _name)
if __name__ == "sitecustomize":  # and not imported by `guard.auto`
    _import_the_users_own()
