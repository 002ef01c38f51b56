"""One call of `train()`, with the trainer's events in their usual order."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import transformers

from guard.errors import UsageError
from guard_agents.data.window import MicroBatches, Window
from guard_agents.data.window_cursor import Source
from guard_agents.frontends.huggingface import subclasses
from guard_agents.frontends.huggingface.checkpoints import Checkpoints
from guard_agents.frontends.huggingface.state import Counters, History
from guard_agents.frontends.huggingface.step import HuggingFaceStep, fire
from guard_agents.frontends.trainers.adapter import Adapter, has_non_finite
from guard_agents.frontends.trainers.attached_run import AttachedRun
from guard_agents.frontends.trainers.driver import Driver
from guard_agents.frontends.trainers.patching import replaced, wrapped
from guard_agents.step.checks import is_scalar
from guard_agents.step.metrics import MonitoredMetrics
from guard_agents.trackers.tensorboard import TensorBoard
from guard_agents.trackers.tracker import Tracker

_UPDATES_AT_A_STREAMS_END = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
"""Older releases carry the gradients of a stream's last, short accumulation into the next epoch."""


class HuggingFaceAdapter(Adapter):
    """Takes the place of the trainer's loop over epochs."""

    history: History

    def __init__(self, trainer: Any, run: AttachedRun, run_epoch: Callable[..., None]) -> None:
        self._trainer, self._run, self._run_epoch = trainer, run, run_epoch
        self._on_epoch_begin = trainer.callback_handler.on_epoch_begin
        self.history, self.held_logs = History(trainer), []
        self._metric_lists = subclasses.MetricLists(trainer)
        self._logged_in_step: dict[str, float] | None = None
        """None between steps."""

    def run_all_epochs(self, **arguments: Any) -> None:
        """Call this in place of the first, since the trainer's `for epoch in range` cannot follow a rollback.

        If the run `has_stepped_aside` afterwards, all epochs are still to be trained.
        """
        self._arguments = arguments
        with self._run.stepping_aside(self, self._trainer.args.device):
            self._train()

    def _train(self) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        arguments = self._arguments
        self._epoch = self.history.next_epoch = arguments["epoch"]
        self._step = HuggingFaceStep(trainer, self._run_epoch, arguments)
        self.subclass_state = subclasses.subclass_state(trainer)
        with self._run.training(self) as driver:
            self._checkpoints = Checkpoints(trainer, driver.checkpoints)
            with (
                wrapped(handler, on_log=self._on_log),
                wrapped(trainer, _evaluate=self._evaluate, _save_checkpoint=self._checkpoints.save),
            ):
                self._start(driver)
                driver.drive()
        trainer.control.should_training_stop = True

    def _start(self, driver: Driver) -> None:
        """The trainer restores its generators before it opens an epoch, but after it has skipped batches."""
        checkpoint = None if driver.is_resumed else self._arguments["resume_from_checkpoint"]
        offset = self._arguments["steps_trained_in_current_epoch"] if checkpoint else 0
        if not driver.is_resumed:
            driver.begin_epoch(self._epoch)
        if checkpoint:
            driver.checkpoints.validate(str(checkpoint))
        if checkpoint and not offset:
            self._trainer._load_rng_state(checkpoint)
        driver.open_data(self._source(), self.global_step, self._epoch, offset)
        if offset:
            self._trainer._load_rng_state(checkpoint)

    def _source(self) -> Source:
        loader, length = self._arguments["train_dataloader"], self._arguments["steps_in_epoch"]
        inner_sampler: Any = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)

        def loader_of(epoch: int) -> Any:
            if hasattr(inner_sampler, "set_epoch"):
                inner_sampler.set_epoch(epoch)
            return loader

        accumulate = self._trainer.args.gradient_accumulation_steps
        return Source(loader_of, lambda offset: offset >= length, lambda: accumulate, lazy=False)

    def objects(self) -> Sequence[Any]:
        trainer = self._trainer
        scaler = getattr(trainer.accelerator, "scaler", None)
        return [self._arguments["model"], trainer.optimizer, trainer.lr_scheduler, scaler, Counters(trainer)]

    def connect(self, metrics: MonitoredMetrics) -> None:
        self._metrics, args, state = metrics, self._trainer.args, self._trainer.state
        is_evaluated = any(name.startswith("eval_") for name in metrics.names)
        strategy = args.eval_strategy if is_evaluated else args.logging_strategy
        intervals = {
            "steps": state.eval_steps if is_evaluated else state.logging_steps,
            "epoch": -(-self._arguments["steps_in_epoch"] // args.gradient_accumulation_steps),
        }
        interval = int(intervals.get(getattr(strategy, "value", strategy)) or 0)
        metrics.describe_trainer(trains_policy=subclasses.trains_policy(self._trainer), interval=interval)

    def trackers(self) -> Iterable[Tracker | None]:
        """The callbacks for W&B and MLflow write to the active run."""
        callbacks = self._trainer.callback_handler.callbacks
        return [TensorBoard.among(getattr(each, "tb_writer", None) for each in callbacks)]

    def note_restore(self) -> None:
        super().note_restore()
        subclasses.forget_weights_sent(self._trainer)

    @property
    def global_step(self) -> int:
        return int(self._trainer.state.global_step)

    @property
    def has_own_resume(self) -> bool:
        return bool(self._arguments["resume_from_checkpoint"])

    @property
    def max_steps(self) -> int:
        return int(self._trainer.state.max_steps)

    @property
    def is_done(self) -> bool:
        state = self._trainer.state
        is_past = state.global_step >= state.max_steps or self.history.next_epoch >= state.num_train_epochs
        return bool(is_past or self._trainer.control.should_training_stop)

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = self.history.next_epoch = epoch
        fire(self._trainer, self._on_epoch_begin)

    def before_step(self, window: Window) -> None:
        is_short = len(window.held) < self._trainer.args.gradient_accumulation_steps
        is_stream = not transformers.trainer_utils.has_length(self._arguments["train_dataloader"])
        if is_short and is_stream and not _UPDATES_AT_A_STREAMS_END:
            raise UsageError(
                f"the dataset ended in the middle of an accumulation, whose gradients transformers "
                f"{transformers.__version__} would carry into the next epoch. The guard cannot follow that: "
                "install transformers 5.27, or make the number of batches a multiple of the accumulation"
            )
        fire(self._trainer, self._trainer.callback_handler.on_step_begin)

    def step(self, batches: MicroBatches, index: int) -> dict[str, Any]:
        trainer = self._trainer
        entries = len(trainer.state.log_history)
        logged = self._logged_in_step = {}
        self._metric_lists.mark()
        if self.is_rerun:
            subclasses.forget_weights_sent(trainer)
        try:
            loss = self._step.run(batches, index, is_rerun=self.is_rerun)
        finally:
            self._logged_in_step = None
            if self.is_rerun:
                subclasses.forget_weights_sent(trainer)
                del trainer.state.log_history[entries:]
        logged |= self._metric_lists.means_since_mark()
        return {**logged, "loss": loss}

    def without_loss(self) -> AbstractContextManager[object]:
        def zero(*_: Any, **__: Any) -> torch.Tensor:
            return torch.zeros((), device=self._trainer.args.device, requires_grad=True).clone()

        return replaced(self._trainer, compute_loss=zero)

    def skip(self, window: Window) -> None:
        self._step.skip(window)

    def after_step(self, *, skipped: bool) -> bool:
        fire(self._trainer, self._trainer.callback_handler.on_step_end)
        self._log_save_evaluate()
        return bool(self._trainer.control.should_epoch_stop)

    def end_epoch(self) -> None:
        state = self._trainer.state
        is_cut_short = state.global_step >= state.max_steps
        self.history.next_epoch = self._epoch + (not is_cut_short)
        fire(self._trainer, self._trainer.callback_handler.on_epoch_end)
        self._log_save_evaluate()

    def forget_missing_checkpoints(self) -> None:
        self._checkpoints.forget_missing()

    def _log_save_evaluate(self) -> None:
        trainer, given = self._trainer, self._arguments
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss,
            self._step.grad_norm,
            given["model"],
            given["trial"],
            self._epoch,
            given["ignore_keys_for_eval"],
            given["start_time"],
            learning_rate=self._step.learning_rate,
        )

    def _on_log(self, on_log: Any, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
        numbers = {name: float(value) for name, value in logs.items() if is_scalar(value)}
        if self._logged_in_step is not None:
            self._logged_in_step |= numbers
        else:  # TRL now logs the means of what the steps have given already
            self._metrics.log({name: numbers[name] for name in numbers if not self._metric_lists.has(name)})
        if self.may_log(state.global_step):
            log = partial(on_log, args, state, control, logs, **kwargs)
            if self._logged_in_step is None or not has_non_finite(numbers.values()):
                return log()
            entries = [state.log_history.pop()] if state.log_history else []
            self.held_logs.append(partial(self._log_late, log, entries, state.global_step))
        control.should_log = False
        return control

    def _log_late(self, log: Callable[[], Any], entries: list[Any], step: int) -> None:
        state = self._trainer.state
        state.log_history.extend(entries)
        with replaced(state, global_step=step):
            log()

    def _evaluate(self, evaluate: Any, *args: Any, **kwargs: Any) -> Any:
        metrics = evaluate(*args, **kwargs)
        self._run.report_numbers(metrics)
        return metrics
