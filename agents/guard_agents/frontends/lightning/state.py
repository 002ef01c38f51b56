"""What Lightning keeps besides the model, the optimizers and the schedulers."""

from typing import Any

import torch
from torch.optim.swa_utils import AveragedModel
from torchmetrics import Metric

_RUNNING = ("value", "cumulated_batch_size", "has_reset", "_forward_cache")


class Counters:
    """The loops' counts of epochs, batches and updates."""

    def __init__(self, trainer: Any) -> None:
        self._loop = loop = trainer.fit_loop.epoch_loop
        optimizer = loop.automatic_optimization.optim_progress.optimizer
        self._epochs, self._batches = trainer.fit_loop.epoch_progress, loop.batch_progress
        self._updates = optimizer.step
        self._manual_updates = loop.manual_optimization.optim_step_progress
        self._is_automatic = trainer.lightning_module.automatic_optimization
        others = (self._manual_updates, optimizer.zero_grad, loop.scheduler_progress)
        progress = (self._epochs, self._batches, self._updates, *others)
        self._trackers = [tracker for each in progress for tracker in (each.total, each.current)]

    def move_to_epoch(self, epoch: int) -> None:
        for tracker in (self._epochs.total, self._epochs.current):
            _set_all(tracker, epoch)

    def move_to_batch(self, epoch: int, offset: int) -> None:
        self.move_to_epoch(epoch)
        self._epochs.increment_ready()
        self._epochs.increment_started()
        _set_all(self._batches.current, offset)
        self._batches.is_last_batch = False

    def set_global_step(self, step: int) -> None:
        _set_all((self._updates if self._is_automatic else self._manual_updates).total, step)

    def state_dict(self) -> dict[str, Any]:
        return {
            "trackers": [vars(tracker) for tracker in self._trackers],
            "is_last_batch": self._batches.is_last_batch,
            "logger_step": self._loop._batches_that_stepped,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for tracker, saved in zip(self._trackers, state["trackers"], strict=True):
            vars(tracker).update(saved)
        self._batches.is_last_batch = state["is_last_batch"]
        self._loop._batches_that_stepped = state["logger_step"]


def _set_all(tracker: Any, count: int) -> None:
    vars(tracker).update(dict.fromkeys(vars(tracker), count))


class RunningMetrics:
    """The sums behind `self.log`, and torchmetrics' states."""

    def __init__(self, trainer: Any) -> None:
        self._module = trainer.lightning_module
        self._results = trainer.fit_loop.epoch_loop._results
        self._metrics = {
            name: each for name, each in self._module.named_modules() if isinstance(each, Metric)
        }
        self._restored: dict[str, dict[str, Any]] = {}
        """Sums of an earlier process, whose names have not been logged in this one yet."""
        self.monitored: dict[str, list[Any]] = {}
        """What was logged under each monitored name since the last step's end."""

    def update_metrics(self, update: Any, key: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Wraps the method of Lightning's results."""
        if key in self._restored:
            vars(self._results[key]).update(self._restored.pop(key))
            self._results[key].to(value.device)
        update(key, value, *args, **kwargs)
        if (values := self.monitored.get(self._results[key].meta.name)) is not None:
            latest = value._forward_cache if isinstance(value, Metric) else value
            if isinstance(latest, torch.Tensor):
                values.append(latest.detach().float().mean())

    def take_monitored(self) -> dict[str, Any]:
        """Still on the device, for the step's one read."""
        means = {name: sum(values) / len(values) for name, values in self.monitored.items() if values}
        self.monitored = {name: [] for name in self.monitored}
        return means

    @property
    def names(self) -> list[str]:
        return [result.meta.name for result in self._results.values()]

    def end_epoch(self) -> None:
        self._restored = {}

    def state_dict(self) -> dict[str, Any]:
        logged = {
            key: {name: value for name, value in vars(result).items() if name in _RUNNING}
            if result.is_tensor
            else {"has_reset": result.has_reset, "_forward_cache": result._forward_cache}
            for key, result in self._results.items()
        }
        return {
            "monitored": self.monitored,
            "logged": {**self._restored, **logged},
            "metrics": {
                name: _sizes(each, [*each._defaults, "_update_count"]) for name, each in self._metrics.items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        results = self._results
        self.monitored = {name: state.get("monitored", {}).get(name, []) for name in self.monitored}
        for key in results.keys() - state["logged"].keys():
            del results[key]
        self._restored = {key: saved for key, saved in state["logged"].items() if key not in results}
        for key, result in results.items():
            vars(result).update(state["logged"][key], _computed=None)
        for name, metric in self._metrics.items():
            _put_back(metric, state["metrics"].get(name, {}))
            metric._computed = None


class CollectedOutputs:
    """The lists, empty when the fit begins, in which a module collects outputs for the epoch's end."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._names = [name for name, value in vars(module).items() if type(value) is list and not value]

    def lengths(self) -> dict[str, int]:
        return _sizes(self._module, [name for name in self._names if self._is_list(name)])

    def cut_back(self, lengths: dict[str, int]) -> None:
        _put_back(self._module, {name: length for name, length in lengths.items() if self._is_list(name)})

    def _is_list(self, name: str) -> bool:
        return isinstance(getattr(self._module, name, None), list)


class History:
    """What changes between steps: the callbacks, the data module, validation results and outputs."""

    def __init__(self, trainer: Any, timer_type: type, outputs: CollectedOutputs) -> None:
        self._outputs = outputs
        self._trainer, self._loop, self._timer_type = trainer, trainer.fit_loop.epoch_loop, timer_type

    def state_dict(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._loop
        return {
            "callbacks": {each.state_key: each.state_dict() for each in self._rewound_callbacks()},
            "averages": [each.state_dict() for each in self._averaged_models()],
            "datamodule": trainer.datamodule.state_dict() if trainer.datamodule else {},
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "validation": loop.val_loop.batch_progress.state_dict(),
            "should_stop": trainer.should_stop,
            "outputs": self._outputs.lengths(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        for callback in self._rewound_callbacks():
            if saved := state["callbacks"].get(callback.state_key):
                callback.load_state_dict(saved)
            if hasattr(callback, "_last_global_step_saved"):
                callback._last_global_step_saved = trainer.global_step
        for model, saved in zip(self._averaged_models(), state["averages"], strict=False):
            model.load_state_dict(saved)
        if state["datamodule"]:
            trainer.datamodule.load_state_dict(state["datamodule"])
        trainer._logger_connector._callback_metrics = state["metrics"]
        self._loop.val_loop.batch_progress.load_state_dict(state["validation"])
        trainer.should_stop = state["should_stop"]
        self._outputs.cut_back(state["outputs"])

    def _averaged_models(self) -> list[AveragedModel]:
        """`WeightAveraging` leaves its model out of its `state_dict`."""
        held = (value for callback in self._trainer.callbacks for value in vars(callback).values())
        return [value for value in held if isinstance(value, AveragedModel)]

    def _rewound_callbacks(self) -> list[Any]:
        """Time that was spent stays spent."""
        return [each for each in self._trainer.callbacks if not isinstance(each, self._timer_type)]


def _sizes(holder: Any, names: list[str]) -> dict[str, Any]:
    """Of a list only its length, since copying it on every step would cost ever more."""
    values = {name: getattr(holder, name, None) for name in names}
    return {name: len(value) if isinstance(value, list) else value for name, value in values.items()}


def _put_back(holder: Any, saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if isinstance(now := getattr(holder, name, None), list):
            del now[value:]
        else:
            setattr(holder, name, value)
