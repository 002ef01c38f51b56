"""Takes over a trainer's epochs, or says why it cannot."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
import transformers
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from guard.errors import UsageError
from guard_agents.frontends.accelerate import refuse_unsupported
from guard_agents.frontends.huggingface import old_loop
from guard_agents.frontends.huggingface.adapter import HuggingFaceAdapter
from guard_agents.frontends.huggingface.step import fire, ignore_event
from guard_agents.frontends.trainers.attached_run import AttachedRun
from guard_agents.frontends.trainers.patching import replaced, require
from guard_agents.model.watched import parameters_of

_TESTED = "transformers 4.57 to 5.27"
_PRIVATE = """
    _inner_training_loop _maybe_log_save_evaluate _evaluate _save_checkpoint _get_output_dir _load_rng_state
    _get_learning_rate get_batch_samples accelerator.state state.best_global_step
"""
_EPOCH_ARGUMENTS = {
    *("model", "epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch", "trial"),
    *("ignore_keys_for_eval", "start_time", "resume_from_checkpoint", "steps_trained_in_current_epoch"),
}
_UPDATE_IN_BACKWARD = ("lomo", "layerwise")


def attach(trainer: Any, run: AttachedRun) -> None:
    is_old = not hasattr(transformers.Trainer, "_run_epoch")
    _refuse_unknown_version(trainer, is_old)
    _refuse_unsupported(trainer)
    train = trainer._inner_training_loop

    @wraps(train)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if run.has_stepped_aside:
            return train(*args, **kwargs)
        with old_loop.taken_over(trainer, run, kwargs) if is_old else _taken_over(trainer, run):
            return train(*args, **kwargs)

    trainer._inner_training_loop = guarded
    for name in ("train", "_inner_training_loop"):
        if getattr(type(trainer), name) is not getattr(transformers.Trainer, name):
            setattr(trainer, name, _noticing_own_loop(trainer, run, name))


@contextmanager
def _taken_over(trainer: Any, run: AttachedRun) -> Iterator[None]:
    """All training happens inside the first epoch, unless the guard cannot start."""
    adapter = HuggingFaceAdapter(trainer, run, trainer._run_epoch)

    def run_first_epoch(**arguments: Any) -> None:
        adapter.run_all_epochs(**arguments)
        if run.has_stepped_aside:
            patches.close()
            fire(trainer, trainer.callback_handler.on_epoch_begin)
            trainer._run_epoch(**arguments)

    with ExitStack() as patches:
        patches.enter_context(replaced(trainer, _run_epoch=run_first_epoch))
        patches.enter_context(replaced(trainer.callback_handler, on_epoch_begin=ignore_event))
        yield


def _refuse_unknown_version(trainer: Any, is_old: bool) -> None:
    library = f"transformers {transformers.__version__}"
    require(trainer, _PRIVATE, library, _TESTED)
    if is_old:
        old_loop.refuse_unsupported(trainer.args)
        if trainer.is_deepspeed_enabled:
            raise UsageError(f"the guard cannot follow DeepSpeed in {library}: install 5.3 or later")
    elif missing := _EPOCH_ARGUMENTS - inspect.signature(transformers.Trainer._run_epoch).parameters.keys():
        raise UsageError(
            f"the guard cannot attach to {library}, whose epoch has no {min(missing)}: install {_TESTED}"
        )


def _refuse_unsupported(trainer: Any) -> None:
    refuse_unsupported(trainer.accelerator.state)
    if any(part in str(trainer.args.optim).lower() for part in _UPDATE_IN_BACKWARD):
        raise UsageError(f"the guard cannot veto {trainer.args.optim}, which updates in the backward pass")


def _noticing_own_loop(trainer: Any, run: AttachedRun, name: str) -> Callable[..., Any]:
    """An override that never calls the trainer's loop would train without any protection."""
    method = getattr(trainer, name)

    def before_update(optimizer: Optimizer, *_: Any) -> None:
        if run.is_training or run.was_bypassed or run.has_stepped_aside:
            return
        if not set(map(id, trainer.model.parameters())).isdisjoint(map(id, parameters_of(optimizer))):
            run.note_bypass(f"{type(trainer).__name__} has a training loop of its own in `{name}`")

    @wraps(method)
    def noticing(*args: Any, **kwargs: Any) -> Any:
        with register_optimizer_step_pre_hook(torch.compiler.disable(before_update)):
            return method(*args, **kwargs)

    return noticing
