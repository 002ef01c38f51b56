"""Before transformers 5.3 the epoch is no method that could be called or replaced, so this supplies one."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers

from guard.errors import UsageError
from guard_agents.frontends.huggingface.adapter import HuggingFaceAdapter
from guard_agents.frontends.huggingface.step import fire
from guard_agents.frontends.trainers.attached_run import AttachedRun
from guard_agents.frontends.trainers.patching import do_nothing, replaced


def refuse_unsupported(args: Any) -> None:
    if args.include_num_input_tokens_seen not in ("no", False):
        raise UsageError("under the guard, include_num_input_tokens_seen needs transformers 5.3 or later")
    if getattr(args, "past_index", -1) >= 0:
        raise UsageError("the guard cannot replay a step that carries memory over through past_index")


@contextmanager
def taken_over(trainer: Any, run: AttachedRun, given: dict[str, Any]) -> Iterator[None]:
    """All training happens inside the first `on_epoch_begin`. The trainer's loop then finds no batches."""
    adapter, handler = HuggingFaceAdapter(trainer, run, partial(_update, trainer)), trainer.callback_handler
    on_epoch_begin = handler.on_epoch_begin

    def train(*event: Any) -> Any:
        trainer._tr_loss = torch.tensor(0.0, device=trainer.args.device)
        adapter.run_all_epochs(**_epoch_arguments(trainer, given))
        if run.has_stepped_aside:
            handler.on_epoch_begin = on_epoch_begin
            return on_epoch_begin(*event)
        trainer._total_loss_scalar += trainer._tr_loss.item()
        idle.enter_context(replaced(trainer, get_batch_samples=lambda *_: ([], None)))
        idle.enter_context(replaced(trainer, _load_rng_state=do_nothing))
        idle.enter_context(replaced(transformers.trainer.logger, warning=do_nothing))  # of the empty epoch
        idle.enter_context(replaced(handler, on_epoch_end=end_empty_epoch))
        return trainer.control

    def end_empty_epoch(*_: Any) -> Any:
        idle.close()
        return trainer.control

    with replaced(handler, on_epoch_begin=train), ExitStack() as idle:
        yield


def _epoch_arguments(trainer: Any, given: dict[str, Any]) -> dict[str, Any]:
    args, loader = trainer.args, trainer.callback_handler.train_dataloader
    accumulate = args.gradient_accumulation_steps
    batches = len(loader) if transformers.trainer_utils.has_length(loader) else args.max_steps * accumulate
    epoch, updates = divmod(trainer.state.global_step, max(1, math.ceil(batches / accumulate)))
    return {
        **{name: given.get(name) for name in ("trial", "ignore_keys_for_eval", "resume_from_checkpoint")},
        "model": trainer.model_wrapped,
        "train_dataloader": loader,
        "epoch": epoch,
        "steps_in_epoch": batches,
        "steps_trained_in_current_epoch": 0 if args.ignore_data_skip else updates * accumulate,
        "start_time": time.time(),
    }


def _update(trainer: Any, model: Any, train_dataloader: list[Any], **_: Any) -> None:
    """An epoch of one update."""
    args, accelerator, handler = trainer.args, trainer.accelerator, trainer.callback_handler
    batches, items = trainer.get_batch_samples(iter(train_dataloader), len(train_dataloader), args.device)
    trainer.current_gradient_accumulation_steps = len(batches)
    for count, inputs in enumerate(batches, 1):
        is_last = count == len(batches)
        accelerator.gradient_state._set_sync_gradients(is_last)
        with nullcontext() if is_last else accelerator.no_sync(model):
            trainer._tr_loss += trainer.training_step(model, inputs, items)
        trainer.current_flos += float(trainer.floating_point_ops(inputs))
        if not is_last:
            fire(trainer, handler.on_substep_end)
    clips = (args.max_grad_norm or 0) > 0
    grad_norm = accelerator.clip_grad_norm_(model.parameters(), args.max_grad_norm) if clips else None
    fire(trainer, handler.on_pre_optimizer_step)
    trainer.optimizer.step()
    fire(trainer, handler.on_optimizer_step)
    learning_rate = trainer._get_learning_rate()
    on_plateau = isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
    if not (accelerator.optimizer_step_was_skipped or on_plateau):
        trainer.lr_scheduler.step()
    model.zero_grad()
    trainer._maybe_log_save_evaluate(trainer._tr_loss, grad_norm, learning_rate=learning_rate)
