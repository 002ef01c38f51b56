"""One call of `fit()`, made of the parts of Lightning's fit loop."""

import copy
import math
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from guard_agents.comm.barrier import call_script
from guard_agents.data.window import MicroBatches, Window
from guard_agents.frontends.lightning.checkpoints import Checkpoints
from guard_agents.frontends.lightning.data import LightningData
from guard_agents.frontends.lightning.state import CollectedOutputs, Counters, History, RunningMetrics
from guard_agents.frontends.lightning.step import LightningStep
from guard_agents.frontends.trainers.adapter import Adapter, has_non_finite
from guard_agents.frontends.trainers.attached_run import AttachedRun
from guard_agents.frontends.trainers.patching import do_nothing, replaced, wrapped
from guard_agents.step.metrics import MonitoredMetrics
from guard_agents.trackers.mlflow import MLflow
from guard_agents.trackers.tensorboard import TensorBoard
from guard_agents.trackers.tracker import Tracker
from guard_agents.trackers.wandb import WandB

_RESTART_FLAGS = ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint")


class LightningAdapter(Adapter):
    """Takes the place of Lightning's fit loop."""

    def __init__(self, trainer: Any, run: AttachedRun, library: Any) -> None:
        self._trainer, self._run, self._library = trainer, run, library
        self._fit, self._loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._counters, self._metrics = Counters(trainer), RunningMetrics(trainer)
        self._step = LightningStep(trainer, self._counters, library.Callback)
        self._outputs = CollectedOutputs(trainer.lightning_module)
        self._steps_per_batch = len(trainer.optimizers)
        self.held_logs, self._is_in_step = [], False
        self.history = History(trainer, library.callbacks.Timer, self._outputs)

    def run(self) -> None:
        """Train to the end. If the run `has_stepped_aside` afterwards, that is left to Lightning's loop."""
        trainer, fit, data = self._trainer, self._fit, LightningData(self._trainer)
        if fit.skip:
            fit.setup_data()
            return
        # Lightning opens the loaders before any hook. In a second fit it opens them again after the hooks.
        opens_twice = trainer.current_epoch > 0 and not fit.is_resuming
        put_loops_back = self._note_loops()
        index, epoch, offset = self._starting_position()
        source = data.set_up(hidden=not opens_twice)
        if fit.skip:
            return
        if offset >= fit.max_batches:
            epoch, offset = epoch + 1, 0
        with self._run.stepping_aside(self, trainer.strategy.root_device), ExitStack() as stack:
            data.refuse_unsupported()
            driver = stack.enter_context(self._run.training(self))
            self._checkpoints = Checkpoints(
                trainer, driver.checkpoints, self._library.callbacks.ModelCheckpoint
            )
            self._intercept(stack)
            if not opens_twice:
                driver.open_data(source, index, epoch, offset, read=not data.is_restored)
            if not driver.is_resumed:
                self._counters.move_to_epoch(epoch)
            if trainer.ckpt_path:
                driver.checkpoints.validate(str(trainer.ckpt_path))
            call_script(fit.on_run_start)
            if not (driver.is_resumed or self.is_done):
                driver.begin_epoch(epoch)
            if opens_twice:
                driver.open_data(source, index, epoch, offset)
            driver.drive()
        if self._run.has_stepped_aside:
            put_loops_back()
            data.hand_back(hidden=not opens_twice)
        else:
            fit.on_run_end()

    def _note_loops(self) -> Callable[[], None]:
        """Return a function that puts back the loops' counters, and what they know of a restart."""
        counters = copy.deepcopy(self._counters.state_dict())
        loops = (self._fit, self._loop, self._loop.val_loop)
        flags = [
            {name: value for name, value in vars(loop).items() if name in _RESTART_FLAGS} for loop in loops
        ]

        def put_back() -> None:
            self._counters.load_state_dict(counters)
            for loop, own in zip(loops, flags, strict=True):
                vars(loop).update(own)

        return put_back

    def _starting_position(self) -> tuple[int, int, int]:
        """The step, epoch and batch at which a checkpoint or an earlier fit left Lightning's loops."""
        fit, loop = self._fit, self._loop
        epochs, batches = fit.epoch_progress.current, loop.batch_progress
        is_midway = epochs.started > epochs.processed
        has_ended = is_midway and batches.is_last_batch
        offset = batches.current.processed if is_midway and not has_ended else 0
        index = loop._batches_that_stepped = (
            self.global_step if self._is_automatic else batches.total.processed
        )
        for each in (fit, loop, loop.val_loop):
            each.on_iteration_done()
        torch.set_grad_enabled(True)
        return index, epochs.processed + has_ended, offset

    def _intercept(self, stack: ExitStack) -> None:
        trainer, loop = self._trainer, self._loop
        for patch in (
            wrapped(trainer, save_checkpoint=self._checkpoints.save),
            replaced(trainer.strategy, remove_checkpoint=self._checkpoints.remove),
            replaced(loop, _broadcast_sigterm_tensor=do_nothing),
            wrapped(loop.val_loop, run=self._validate),
            wrapped(loop._results, update_metrics=self._metrics.update_metrics),
            *(wrapped(logger, log_metrics=self._log) for logger in trainer.loggers),
        ):
            stack.enter_context(patch)
        # On SIGTERM the guard has all ranks save at one step. Lightning's handler would leave before that.
        users = trainer._signal_connector._original_handlers.get(signal.SIGTERM)
        if users is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, users))

    def objects(self) -> Sequence[Any]:
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        optimizers = [each for each in trainer.optimizers if type(each).__name__ != "_MockOptimizer"]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        return [trainer.model, *optimizers, *schedulers, scaler, self._counters, self._metrics]

    def connect(self, metrics: MonitoredMetrics) -> None:
        self._monitored, self._metrics.monitored = metrics, {name: [] for name in metrics.names}
        batches = self._fit.max_batches * (self._trainer.check_val_every_n_epoch or 1)
        interval = batches // self._trainer.accumulate_grad_batches if math.isfinite(batches) else 0
        metrics.describe_trainer(trains_policy=False, interval=interval)

    def trackers(self) -> Iterable[Tracker | None]:
        """Not through `log_metrics`, which would move W&B's step counter."""
        loggers = self._trainer.loggers
        opened = [getattr(logger, "_experiment", None) for logger in loggers]
        yield from (TensorBoard.among(opened), WandB.among(opened))
        for logger in loggers:
            if isinstance(logger, self._library.loggers.MLFlowLogger) and logger._run_id:
                yield MLflow(partial(getattr, logger, "experiment"), logger._run_id)

    @property
    def global_step(self) -> int:
        return int(self._trainer.global_step)

    @property
    def has_own_resume(self) -> bool:
        return bool(self._trainer.ckpt_path)

    @property
    def max_steps(self) -> int | None:
        """As `estimated_stepping_batches` has it, which may set up the data anew."""
        trainer = self._trainer
        per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        is_bounded = math.isfinite(per_epoch) and (trainer.max_epochs or 0) > 0
        limits = [math.ceil(per_epoch) * trainer.max_epochs] if is_bounded else []
        return min(limits + [trainer.max_steps] * (trainer.max_steps > 0), default=None)

    @property
    def is_done(self) -> bool:
        return bool(self._fit.done)

    def begin_epoch(self, epoch: int) -> None:
        self._counters.move_to_epoch(epoch)
        call_script(self._fit.on_advance_start)
        self._loop.reset()

    def before_step(self, window: Window) -> None:
        self._counters.move_to_batch(window.epoch, window.offset)
        self._step_before, self._outputs_before = self.global_step, self._outputs.lengths()

    def step(self, batches: MicroBatches, index: int) -> dict[str, Any]:
        if self._is_automatic:
            self._counters.set_global_step(index)
        self._outputs.cut_back(self._outputs_before)
        self._is_in_step = True
        try:
            loss = self._step.run(batches, is_rerun=self.is_rerun)
        finally:
            self._is_in_step = False
        if self._monitored.is_awaited:
            self._monitored.note_names(self._metrics.names)
        return {**self._metrics.take_monitored(), "loss": loss}

    @contextmanager
    def unseen(self) -> Iterator[None]:
        before, self._outputs_before = self._outputs_before, self._outputs.lengths()
        try:
            with super().unseen():
                yield
        finally:
            self._outputs.cut_back(self._outputs_before)
            self._outputs_before = before

    def skip(self, window: Window) -> None:
        loop = self._loop
        self._outputs.cut_back(self._outputs_before)
        loop.batch_progress.increment_by(len(window.held), is_last_batch=window.ends_epoch)
        self._counters.set_global_step(self.global_step + self._steps_per_batch)
        loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if window.ends_epoch:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        self._trainer.lightning_module.zero_grad()

    def after_step(self, *, skipped: bool) -> bool:
        """What is left of the epoch loop's `advance`."""
        trainer, loop, call = self._trainer, self._loop, self._library.trainer.call
        if skipped:
            self._end_skipped_batch()
        elif (end := self._step.end) is None:
            return True
        else:
            self._steps_per_batch = self.global_step - self._step_before
            call._call_callback_hooks(trainer, "on_train_batch_end", *end)
            call._call_lightning_module_hook(trainer, "on_train_batch_end", *end)
            trainer._logger_connector.on_batch_end()
            loop.batch_progress.increment_completed()
            trainer._logger_connector.update_train_step_metrics()
        loop.on_advance_end(self._fit._data_fetcher)
        return False

    def _end_skipped_batch(self) -> None:
        """It has no outputs, so only the callbacks that go by the clock and the count are called."""
        trainer, kinds = self._trainer, self._library.callbacks
        trainer._logger_connector.on_batch_start(None)
        for callback in trainer.callbacks:
            if isinstance(callback, kinds.Checkpoint | kinds.ProgressBar | kinds.Timer):
                callback.on_train_batch_end(trainer, trainer.lightning_module, {}, None, self._loop.batch_idx)

    def end_epoch(self) -> None:
        self._fit.on_advance_end()
        self._metrics.end_epoch()

    def _log(self, log_metrics: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self.may_log(self._loop._batches_that_stepped):
            return
        metrics = args[0] if args else kwargs.get("metrics")
        if self._is_in_step and isinstance(metrics, dict) and has_non_finite(metrics.values()):
            self.held_logs.append(partial(log_metrics, *args, **kwargs))
        else:
            log_metrics(*args, **kwargs)

    def _validate(self, validate: Callable[[], Any]) -> Any:
        outputs = validate()
        self._run.report_numbers({name: value for each in outputs or () for name, value in each.items()})
        return outputs

    def forget_missing_checkpoints(self) -> None:
        self._checkpoints.forget_missing()
