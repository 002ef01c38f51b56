"""What the trainer keeps besides the model, the optimizer and the scheduler."""

from typing import Any

from transformers.trainer_callback import ExportableState

BEST = ("best_metric", "best_global_step", "best_model_checkpoint")
_COUNTS = ("global_step", "epoch", "num_input_tokens_seen")
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
_STEP_SUMS = ("_tr_loss", "current_flos")
KEPT_ATTRIBUTES = (*_SUMS, *_STEP_SUMS)
"""Those of the trainer itself that `Counters` and `History` save."""


class Counters:
    """The counts and sums that a step changes."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "state": _attributes(trainer.state, _COUNTS),
            "own": _attributes(trainer, _STEP_SUMS),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._trainer.state).update(state["state"])
        vars(self._trainer).update(state["own"])


class History:
    """What logging, evaluation and saving change."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.next_epoch = 0

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        return {
            "state": _attributes(state, (*BEST, "log_history", "total_flos")),
            "own": _attributes(trainer, _SUMS),
            "callbacks": {
                type(each).__name__: each.state().get("attributes", {}) for each in self._stateful_callbacks()
            },
            "stops_early": trainer.control.should_training_stop and state.global_step < state.max_steps,
            "next_epoch": self.next_epoch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(state["state"])
        vars(trainer).update(state["own"])
        for callback in self._stateful_callbacks():
            vars(callback).update(state["callbacks"].get(type(callback).__name__, {}))
        trainer.control.should_training_stop, self.next_epoch = state["stops_early"], state["next_epoch"]

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]


def _attributes(holder: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Those that this version of transformers has."""
    return {name: getattr(holder, name) for name in names if hasattr(holder, name)}
