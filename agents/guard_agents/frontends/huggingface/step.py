"""One update: the trainer's own epoch, given only that update's batches and left before it logs."""

import inspect
from collections.abc import Callable
from typing import Any

from guard_agents.comm.barrier import call_script
from guard_agents.data.window import MicroBatches, Window
from guard_agents.frontends.trainers.patching import LeaveLoop, replaced, wrapped
from guard_agents.model.engines import engines_among
from guard_agents.tensors.trees import cloned, copy_tree, same


def ignore_event(args: Any, state: Any, control: Any, **_: Any) -> Any:
    """Replaces an event of the callback handler, so that no callback gets it."""
    return control


def fire(trainer: Any, event: Callable[..., Any]) -> None:
    trainer.control = call_script(event, trainer.args, trainer.state, trainer.control)


class HuggingFaceStep:
    """Runs or skips one update, and keeps what the trainer logs of it."""

    def __init__(self, trainer: Any, run_epoch: Callable[..., None], arguments: dict[str, Any]) -> None:
        self._trainer, self._run_epoch, self._arguments = trainer, run_epoch, arguments
        self.grad_norm: Any = None
        self.learning_rate: Any = None

    def run(self, batches: MicroBatches, index: int, *, is_rerun: bool) -> Any:
        trainer, losses = self._trainer, []

        def noting_loss(training_step: Any, *args: Any, **kwargs: Any) -> Any:
            loss = training_step(*args, **kwargs)
            losses.append(copy_tree(loss, cloned, same))  # a CUDA graph writes the next one over it
            return loss

        events = ["on_step_begin", "on_step_end", "on_epoch_end"] + (["on_substep_end"] if is_rerun else [])
        one_update = {
            "train_dataloader": batches,
            "steps_in_epoch": len(batches),
            "num_update_steps_per_epoch": 1,
        }
        trainer.state.global_step = index
        with (
            wrapped(trainer, training_step=noting_loss),
            replaced(trainer, _maybe_log_save_evaluate=self._leave),
            replaced(trainer.callback_handler, **dict.fromkeys(events, ignore_event)),
        ):
            try:
                self._run_epoch(**{**self._arguments, **one_update, "resume_from_checkpoint": None})
            except LeaveLoop:
                self._move_past(batches.window, index)
        return sum(losses[1:], losses[0])

    def skip(self, window: Window) -> None:
        trainer = self._trainer
        self._move_past(window, trainer.state.global_step)
        self.grad_norm, self.learning_rate = None, trainer._get_learning_rate()
        scheduler = trainer.lr_scheduler
        for engine in engines_among([trainer.model_wrapped]):
            scheduler = engine.scheduler or scheduler  # the trainer's wrapper of an engine's does not step it
        if "metrics" not in inspect.signature(scheduler.step).parameters:
            scheduler.step()
        trainer.model.zero_grad()
        # The logged losses are means over the steps since these.
        trainer._globalstep_last_logged += 1
        if hasattr(trainer, "_initial_global_step"):
            trainer._initial_global_step += 1

    def _leave(self, _: Any, grad_norm: Any, *__: Any, learning_rate: Any = None, **___: Any) -> None:
        self.grad_norm, self.learning_rate = grad_norm, learning_rate
        raise LeaveLoop

    def _move_past(self, window: Window, index: int) -> None:
        state = self._trainer.state
        state.global_step = index + 1
        state.epoch = window.epoch + (window.offset + len(window.held)) / self._arguments["steps_in_epoch"]
