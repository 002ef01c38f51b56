"""What the trainer keeps besides the model, the optimizer and the scheduler."""

from typing import Any

from transformers.trainer_callback import ExportableState

BEST = ("best_metric", "best_global_step", "best_model_checkpoint")
_COUNTS = ("global_step", "epoch", "num_input_tokens_seen")
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


class Counters:
    """What a step changes."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {"state": _some(trainer.state, _COUNTS), "own": _some(trainer, ("_tr_loss", "current_flos"))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self._trainer.state).update(saved["state"])
        vars(self._trainer).update(saved["own"])


class History:
    """What logging, evaluation and saving change."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        return {
            "state": _some(state, (*BEST, "log_history", "total_flos")),
            "own": _some(trainer, _SUMS),
            "callbacks": {
                type(each).__name__: each.state().get("attributes", {}) for each in self._stateful_callbacks()
            },
            "stops_early": trainer.control.should_training_stop and state.global_step < state.max_steps,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(saved["state"])
        vars(trainer).update(saved["own"])
        for callback in self._stateful_callbacks():
            vars(callback).update(saved["callbacks"].get(type(callback).__name__, {}))
        trainer.control.should_training_stop = saved["stops_early"]

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]


def _some(holder: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Those that this version of transformers has."""
    return {name: getattr(holder, name) for name in names if hasattr(holder, name)}
