"""Guards Lightning's `Trainer`, under either of the package's names, by driving the parts of its fit loop."""

import importlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from guard.errors import UsageError
from guard_agents.trainers.adapter import Adapter
from guard_agents.trainers.attached_run import AttachedRun
from guard_agents.trainers.lightning_data import LightningData
from guard_agents.trainers.lightning_state import CollectedOutputs, Counters, RunningMetrics
from guard_agents.trainers.lightning_step import LightningStep
from guard_agents.trainers.patching import do_nothing, replaced, require
from guard_agents.trainers.windows import Turn, Window

_PRIVATE = """
    _run_stage _signal_connector._original_handlers _logger_connector._callback_metrics
    fit_loop._combined_loader fit_loop._data_fetcher fit_loop._load_combined_loader_states
    fit_loop._last_train_dl_reload_epoch fit_loop._can_stop_early fit_loop.on_iteration_done
    fit_loop.epoch_loop._batches_that_stepped fit_loop.epoch_loop._results.update_metrics
    fit_loop.epoch_loop.automatic_optimization.optim_progress fit_loop.epoch_loop.manual_optimization
"""
_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
_PRECISIONS = {"Precision", "MixedPrecision", "HalfPrecision", "DoublePrecision"}


def attach(trainer: Any, run: AttachedRun) -> None:
    home = next(kind for kind in reversed(type(trainer).__mro__) if kind.__name__ == "Trainer").__module__
    library = importlib.import_module(home.removesuffix(".trainer.trainer"))
    require(trainer, _PRIVATE, f"Lightning {library.__version__}", "lightning 2.6")
    _refuse_unsupported(trainer)
    run_stage = trainer._run_stage

    def guarded() -> Any:
        """The tuner's trial runs, which diverge on purpose, do not come this way."""
        with replaced(trainer.fit_loop, run=lambda: _Fit(trainer, run, library).run()):
            return run_stage()

    trainer._run_stage = guarded


def _refuse_unsupported(trainer: Any) -> None:
    for part, supported in ((trainer.strategy, _STRATEGIES), (trainer.precision_plugin, _PRECISIONS)):
        own = next(
            kind.__name__ for kind in type(part).__mro__ if "lightning" in kind.__module__.partition(".")[0]
        )
        if own not in supported:
            raise UsageError(
                f"the guard cannot protect training with {own}: it supports {', '.join(sorted(supported))}"
            )
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise UsageError(
            'the guard cannot follow a trainer into the processes that it spawns or forks: use strategy="ddp"'
        )


class _Fit(Adapter):
    def __init__(self, trainer: Any, run: AttachedRun, library: Any) -> None:
        self._trainer, self._run, self._library = trainer, run, library
        self._fit, self._loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._counters, self._metrics = Counters(trainer), RunningMetrics(trainer)
        self._step = LightningStep(trainer, self._counters, library.Callback)
        self._outputs = CollectedOutputs(trainer.lightning_module)
        self._steps_per_batch = len(trainer.optimizers)
        self._last_logged = self._logged_up_to = -1
        self._is_replaying = False

    def run(self) -> None:
        """In place of the fit loop's."""
        fit, data = self._fit, LightningData(self._trainer)
        if fit.skip:
            fit.setup_data()
            return
        index, epoch, offset = self._stand_still()
        source = data.set_up()
        if fit.skip:
            return
        if offset >= fit.max_batches:
            epoch, offset = epoch + 1, 0
        with self._run.training(self) as driver, ExitStack() as stack:
            self._shelf = driver.shelf
            self._intercept(stack)
            cursor = driver.open_data(source, index, epoch)
            if not driver.is_resumed:
                cursor.pass_over(offset, read=not data.is_restored)
                self._counters.stand_before_epoch(epoch)
                if self._trainer.ckpt_path:
                    driver.shelf.validate(str(self._trainer.ckpt_path))
            fit.on_run_start()
            if not (driver.is_resumed or self.is_done):
                driver.begin_epoch(epoch)
            driver.drive()
        fit.on_run_end()

    def _stand_still(self) -> tuple[int, int, int]:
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
        self._shelf.delete = trainer.strategy.remove_checkpoint
        parts: list[tuple[Any, dict[str, Any]]] = [
            (trainer, {"save_checkpoint": partial(self._save_checkpoint, trainer.save_checkpoint)}),
            (trainer.strategy, {"remove_checkpoint": lambda path: self._shelf.release(str(path))}),
            (loop, {"_broadcast_sigterm_tensor": do_nothing}),
            (loop.val_loop, {"run": partial(self._validate, loop.val_loop.run)}),
            (loop._results, {"update_metrics": self._metrics.update_metrics}),
            *((each, {"log_metrics": partial(self._log, each.log_metrics)}) for each in trainer.loggers),
        ]
        for part, attributes in parts:
            stack.enter_context(replaced(part, **attributes))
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

    @property
    def global_step(self) -> int:
        return int(self._trainer.global_step)

    @property
    def is_done(self) -> bool:
        return bool(self._fit.done)

    def begin_epoch(self, epoch: int) -> None:
        self._counters.stand_before_epoch(epoch)
        self._fit.on_advance_start()
        self._loop.reset()

    def before_step(self, window: Window) -> None:
        self._counters.stand_before_batch(window.epoch, window.offset)
        self._step_before, self._outputs_before = self.global_step, self._outputs.lengths()

    def step(self, turn: Turn, index: int) -> Any:
        if self._is_automatic:
            self._counters.set_global_step(index)
        self._outputs.cut_back(self._outputs_before)
        self._is_replaying = not self.is_first_attempt
        try:
            return self._step.run(turn, is_seen=self.is_first_attempt)
        finally:
            self._is_replaying = False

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
        """It has no outputs, so only the callbacks that go by the clock and the count hear of it."""
        trainer, kinds = self._trainer, self._library.callbacks
        trainer._logger_connector.on_batch_start(None)
        for callback in trainer.callbacks:
            if isinstance(callback, kinds.Checkpoint | kinds.ProgressBar | kinds.Timer):
                callback.on_train_batch_end(trainer, trainer.lightning_module, {}, None, self._loop.batch_idx)

    def end_epoch(self) -> None:
        self._fit.on_advance_end()
        self._metrics.end_epoch()

    def _log(self, log_metrics: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Loggers cannot take back what they have been told, so they hear of each step once."""
        step = self._loop._batches_that_stepped
        if not self._is_replaying and step > self._logged_up_to:
            self._last_logged = step
            log_metrics(*args, **kwargs)

    def _validate(self, validate: Callable[[], Any]) -> Any:
        outputs = validate()
        self._run.report(**dict(_numbers(outputs or ())))
        return outputs

    def _save_checkpoint(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        save(filepath, *args, **kwargs)
        is_written = type(self._trainer.strategy.checkpoint_io).__name__ != "AsyncCheckpointIO"
        self._shelf.add(str(filepath), validate=is_written)

    def forget_missing_checkpoints(self) -> None:
        shelf = self._shelf
        for callback in self._trainer.callbacks:
            if not isinstance(callback, self._library.callbacks.ModelCheckpoint):
                continue
            best = {path: score for path, score in callback.best_k_models.items() if shelf.exists(path)}
            ranked = sorted(best, key=lambda path: float(best[path]), reverse=callback.mode == "max")
            if len(best) < len(callback.best_k_models):
                callback.best_k_models = best
                callback.best_model_path, callback.kth_best_model_path = (
                    (ranked[0], ranked[-1]) if best else ("", "")
                )
                callback.best_model_score = best.get(callback.best_model_path)
            elif callback.best_model_path and not shelf.exists(callback.best_model_path):
                callback.best_model_path = shelf.newest() or ""
            shelf.held -= {*best, callback.best_model_path}

    def state_dict(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._loop
        return {
            "callbacks": {each.state_key: each.state_dict() for each in self._rewound_callbacks()},
            "datamodule": trainer.datamodule.state_dict() if trainer.datamodule else {},
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "validation": loop.val_loop.batch_progress.state_dict(),
            "outputs": self._outputs.lengths(),
            "should_stop": trainer.should_stop,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        for callback in self._rewound_callbacks():
            if saved := state["callbacks"].get(callback.state_key):
                callback.load_state_dict(saved)
            if hasattr(callback, "_last_global_step_saved"):
                callback._last_global_step_saved = self.global_step
        if state["datamodule"]:
            trainer.datamodule.load_state_dict(state["datamodule"])
        trainer._logger_connector._callback_metrics = state["metrics"]
        self._loop.val_loop.batch_progress.load_state_dict(state["validation"])
        self._outputs.cut_back(state["outputs"])
        trainer.should_stop, self._logged_up_to = state["should_stop"], self._last_logged

    def _rewound_callbacks(self) -> list[Any]:
        """Time that was spent stays spent."""
        return [
            each for each in self._trainer.callbacks if not isinstance(each, self._library.callbacks.Timer)
        ]


def _numbers(outputs: Sequence[dict[str, Any]]) -> Iterator[tuple[str, float]]:
    for metrics in outputs:
        yield from ((name, value) for name, value in metrics.items() if torch.as_tensor(value).numel() == 1)
