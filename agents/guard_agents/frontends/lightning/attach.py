"""Takes over a trainer's fit loop, or says why it cannot."""

import importlib
from collections.abc import Callable
from typing import Any

from guard.errors import UsageError
from guard_agents.frontends.lightning.adapter import LightningAdapter
from guard_agents.frontends.trainers.attached_run import AttachedRun
from guard_agents.frontends.trainers.patching import require, wrapped

_PRIVATE = """
    _run_stage _signal_connector._original_handlers _logger_connector._callback_metrics
    fit_loop._combined_loader fit_loop._data_fetcher fit_loop._load_combined_loader_states
    fit_loop._last_train_dl_reload_epoch fit_loop._can_stop_early fit_loop.is_resuming
    fit_loop.epoch_loop._batches_that_stepped fit_loop.epoch_loop._results.update_metrics
    fit_loop.epoch_loop.automatic_optimization.optim_progress fit_loop.epoch_loop.manual_optimization
"""
_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
_PRECISIONS = {"Precision", "MixedPrecision", "HalfPrecision", "DoublePrecision"}


def attach(trainer: Any, run: AttachedRun) -> None:
    home = next(kind for kind in reversed(type(trainer).__mro__) if kind.__name__ == "Trainer").__module__
    library = importlib.import_module(home.removesuffix(".trainer.trainer"))
    require(trainer, _PRIVATE, f"Lightning {library.__version__}", "lightning 2.6")
    _refuse_unsupported(trainer, library)
    run_stage = trainer._run_stage

    def fit(plain: Callable[[], None]) -> None:
        if not run.has_stepped_aside:
            LightningAdapter(trainer, run, library).run()
        if run.has_stepped_aside:
            plain()

    def guarded() -> Any:
        """The tuner's trial runs, which diverge on purpose, do not come this way."""
        with wrapped(trainer.fit_loop, run=fit):
            return run_stage()

    trainer._run_stage = guarded


def _refuse_unsupported(trainer: Any, library: Any) -> None:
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
    if any(isinstance(each, library.callbacks.StochasticWeightAveraging) for each in trainer.callbacks):
        raise UsageError(
            "the guard cannot take back what StochasticWeightAveraging does to the scheduler and the loop: "
            "use the WeightAveraging callback"
        )
