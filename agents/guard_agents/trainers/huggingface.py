"""Guards `transformers.Trainer`. The step is the trainer's own epoch, given the batches of one update."""

import inspect
from collections.abc import Sequence
from functools import partial, wraps
from numbers import Real
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState

from guard.errors import UsageError
from guard_agents.trainers.accelerated import refuse_unsupported
from guard_agents.trainers.adapter import Adapter
from guard_agents.trainers.attached_run import AttachedRun
from guard_agents.trainers.patching import replaced, require
from guard_agents.trainers.windows import Source, Turn, Window

_PRIVATE = """
    _inner_training_loop _run_epoch _maybe_log_save_evaluate _evaluate _save_checkpoint _get_output_dir
    _load_rng_state accelerator.state callback_handler.call_event
"""
_EPOCH_ARGUMENTS = {
    *("model", "epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch", "trial"),
    *("ignore_keys_for_eval", "start_time", "resume_from_checkpoint", "steps_trained_in_current_epoch"),
}
_TESTED = "transformers 5.27"
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
_UPDATE_IN_BACKWARD = ("lomo", "layerwise")


def attach(trainer: Any, run: AttachedRun) -> None:
    _refuse_unsupported(trainer)
    train = trainer._inner_training_loop

    @wraps(train)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        training = _Training(trainer, run)
        with (
            replaced(trainer, _run_epoch=training.run_all_epochs),
            replaced(trainer.callback_handler, on_epoch_begin=_unheard),
        ):
            return train(*args, **kwargs)

    trainer._inner_training_loop = guarded


def _refuse_unsupported(trainer: Any) -> None:
    library = f"transformers {transformers.__version__}"
    require(trainer, _PRIVATE, library, _TESTED)
    if trainer.args.deepspeed or trainer.is_deepspeed_enabled:
        raise UsageError(
            "the guard cannot protect training with DeepSpeed, which owns the update: use DDP or FSDP2"
        )
    refuse_unsupported(trainer.accelerator.state)
    if missing := _EPOCH_ARGUMENTS - inspect.signature(transformers.Trainer._run_epoch).parameters.keys():
        raise UsageError(
            f"the guard cannot attach to {library}, whose epoch has no {min(missing)}: install {_TESTED}"
        )
    for name in ("train", "_inner_training_loop"):
        if _has_own_loop(getattr(type(trainer), name)):
            raise UsageError(
                f"{type(trainer).__name__} has a training loop of its own in `{name}`, "
                "which the guard cannot reach: use guard.watch in that loop"
            )
    if any(part in str(trainer.args.optim).lower() for part in _UPDATE_IN_BACKWARD):
        raise UsageError(f"the guard cannot veto {trainer.args.optim}, which updates in the backward pass")


def _has_own_loop(method: Any) -> bool:
    """An override that never calls the trainer's loop would train without any protection."""
    calls = inspect.unwrap(method).__code__.co_names
    return not {"super", "Trainer", "_inner_training_loop", "_run_epoch"}.intersection(calls)


def _unheard(args: Any, state: Any, control: Any, **_: Any) -> Any:
    return control


class _Updated(BaseException):
    """Leaves the trainer's epoch where it would go on to log, evaluate and save."""


class _Counters:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        return {
            "state": {
                name: getattr(state, name) for name in ("global_step", "epoch", "num_input_tokens_seen")
            },
            "loss": trainer._tr_loss,
            "flos": trainer.current_flos,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self._trainer.state).update(saved["state"])
        self._trainer._tr_loss, self._trainer.current_flos = saved["loss"], saved["flos"]


class _Training(Adapter):
    def __init__(self, trainer: Any, run: AttachedRun) -> None:
        self._trainer, self._run = trainer, run
        self._run_epoch = trainer._run_epoch
        self._on_epoch_begin = trainer.callback_handler.on_epoch_begin
        self._readings: dict[str, Any] = {"grad_norm": None, "learning_rate": None}
        self._last_logged = self._logged_up_to = -1

    def run_all_epochs(self, **arguments: Any) -> None:
        """In place of the first, since the trainer's `for epoch in range` cannot follow a rollback."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        self._arguments, self._epoch = arguments, arguments["epoch"]
        self._next_epoch = self._epoch
        with (
            self._run.training(self) as driver,
            replaced(handler, on_log=partial(self._on_log, handler.on_log)),
            replaced(
                trainer,
                _evaluate=partial(self._evaluate, trainer._evaluate),
                _save_checkpoint=partial(self._save_checkpoint, trainer._save_checkpoint),
            ),
        ):
            self._shelf = driver.shelf
            checkpoint = None if driver.is_resumed else arguments["resume_from_checkpoint"]
            offset = arguments["steps_trained_in_current_epoch"] if checkpoint else 0
            if not driver.is_resumed:
                driver.begin_epoch(self._epoch)
            if checkpoint and not offset:
                trainer._load_rng_state(checkpoint)
            driver.open_data(self._source(), self.global_step, self._epoch).pass_over(offset)
            if offset:
                trainer._load_rng_state(checkpoint)
            if checkpoint:
                driver.shelf.validate(str(checkpoint))
            driver.drive()
        trainer.control.should_training_stop = True

    def _source(self) -> Source:
        loader, length = self._arguments["train_dataloader"], self._arguments["steps_in_epoch"]
        inner_sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)

        def loader_of(epoch: int) -> Any:
            if hasattr(inner_sampler, "set_epoch"):
                inner_sampler.set_epoch(epoch)  # type: ignore[union-attr]
            return loader

        accumulate = self._trainer.args.gradient_accumulation_steps
        return Source(loader_of, lambda offset: offset >= length, lambda: accumulate, lazy=False)

    def objects(self) -> Sequence[Any]:
        trainer = self._trainer
        scaler = getattr(trainer.accelerator, "scaler", None)
        return [self._arguments["model"], trainer.optimizer, trainer.lr_scheduler, scaler, _Counters(trainer)]

    @property
    def global_step(self) -> int:
        return int(self._trainer.state.global_step)

    @property
    def is_done(self) -> bool:
        state = self._trainer.state
        is_past = state.global_step >= state.max_steps or self._next_epoch >= state.num_train_epochs
        return bool(is_past or self._trainer.control.should_training_stop)

    def _call(self, event: Any) -> None:
        trainer = self._trainer
        trainer.control = event(trainer.args, trainer.state, trainer.control)

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = self._next_epoch = epoch
        self._call(self._on_epoch_begin)

    def before_step(self, window: Window) -> None:
        self._call(self._trainer.callback_handler.on_step_begin)

    def step(self, turn: Turn, index: int) -> Any:
        trainer, losses = self._trainer, []
        training_step = trainer.training_step

        def noting_loss(*args: Any, **kwargs: Any) -> Any:
            losses.append(training_step(*args, **kwargs))
            return losses[-1]

        def leave(_: Any, grad_norm: Any, *__: Any, learning_rate: Any = None, **___: Any) -> None:
            self._readings = {"grad_norm": grad_norm, "learning_rate": learning_rate}
            raise _Updated

        unheard = ["on_step_begin", "on_step_end", "on_epoch_end"]
        unheard += [] if self.is_first_attempt else ["on_substep_end"]
        one_update = {"train_dataloader": turn, "steps_in_epoch": len(turn), "num_update_steps_per_epoch": 1}
        trainer.state.global_step = index
        with (
            replaced(trainer, training_step=noting_loss, _maybe_log_save_evaluate=leave),
            replaced(trainer.callback_handler, **dict.fromkeys(unheard, _unheard)),
        ):
            try:
                self._run_epoch(**{**self._arguments, **one_update, "resume_from_checkpoint": None})
            except _Updated:
                self._stand_after(turn.window, index)
        return sum(losses[1:], losses[0])

    def _stand_after(self, window: Window, index: int) -> None:
        state = self._trainer.state
        state.global_step = index + 1
        state.epoch = window.epoch + (window.offset + len(window.held)) / self._arguments["steps_in_epoch"]

    def skip(self, window: Window) -> None:
        trainer = self._trainer
        self._stand_after(window, self.global_step)
        self._readings = {"grad_norm": None, "learning_rate": trainer._get_learning_rate()}
        if "metrics" not in inspect.signature(trainer.lr_scheduler.step).parameters:
            trainer.lr_scheduler.step()
        trainer.model.zero_grad()
        # The logged loss is a mean over the steps since these.
        trainer._globalstep_last_logged += 1
        trainer._initial_global_step += 1

    def after_step(self, *, skipped: bool) -> bool:
        self._call(self._trainer.callback_handler.on_step_end)
        self._log_save_evaluate()
        return bool(self._trainer.control.should_epoch_stop)

    def end_epoch(self) -> None:
        state = self._trainer.state
        is_cut_short = state.global_step >= state.max_steps
        self._next_epoch = self._epoch + (not is_cut_short)
        self._call(self._trainer.callback_handler.on_epoch_end)
        self._log_save_evaluate()

    def _log_save_evaluate(self) -> None:
        trainer, given = self._trainer, self._arguments
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss,
            self._readings["grad_norm"],
            given["model"],
            given["trial"],
            self._epoch,
            given["ignore_keys_for_eval"],
            given["start_time"],
            learning_rate=self._readings["learning_rate"],
        )

    def _on_log(self, on_log: Any, args: Any, state: Any, control: Any, *logs: Any, **kwargs: Any) -> Any:
        """Loggers cannot take back what they have been told, so they hear of each step once."""
        if state.global_step <= self._logged_up_to:
            control.should_log = False
            return control
        self._last_logged = state.global_step
        return on_log(args, state, control, *logs, **kwargs)

    def _evaluate(self, evaluate: Any, *args: Any, **kwargs: Any) -> Any:
        metrics = evaluate(*args, **kwargs)
        self._run.report(**{name: value for name, value in metrics.items() if isinstance(value, Real)})
        return metrics

    def _save_checkpoint(
        self, save: Any, model: torch.nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        trainer, shelf = self._trainer, self._shelf
        limit, folder = trainer.args.save_total_limit, Path(trainer._get_output_dir(trial=trial))
        with replaced(trainer.args, save_total_limit=None):
            save(model, trial, *args, **kwargs)
        trainer.accelerator.wait_for_everyone()
        newest = str(folder / f"checkpoint-{self.global_step}")
        shelf.add(newest)
        if limit and limit > 0:
            saved = shelf.listed(
                lambda: transformers.trainer_utils.sort_checkpoints(str(folder), use_mtime=True)
            )
            saved = [path for path in saved if path not in shelf.held]
            protected = {newest, str(Path(trainer.state.best_model_checkpoint or newest))}
            shelf.release(*[path for path in saved if path not in protected][: max(0, len(saved) - limit)])

    def forget_missing_checkpoints(self) -> None:
        state = self._trainer.state
        if state.best_model_checkpoint is None:
            return
        if self._shelf.exists(state.best_model_checkpoint):
            self._shelf.held.discard(state.best_model_checkpoint)
        else:
            vars(state).update(dict.fromkeys(_BEST))

    def _stateful_callbacks(self) -> list[Any]:
        return [
            each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)
        ]

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        return {
            "state": {name: getattr(state, name) for name in (*_BEST, "log_history", "total_flos")},
            "sums": {name: getattr(trainer, name) for name in _SUMS},
            "callbacks": {
                type(each).__name__: each.state().get("attributes", {}) for each in self._stateful_callbacks()
            },
            "next_epoch": self._next_epoch,
            "stops_early": trainer.control.should_training_stop and state.global_step < state.max_steps,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(saved["state"])
        vars(trainer).update(saved["sums"])
        for callback in self._stateful_callbacks():
            vars(callback).update(saved["callbacks"].get(type(callback).__name__, {}))
        self._next_epoch, self._logged_up_to = saved["next_epoch"], self._last_logged
        trainer.control.should_training_stop = saved["stops_early"]
