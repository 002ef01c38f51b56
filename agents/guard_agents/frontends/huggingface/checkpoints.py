"""Tracks the trainer's checkpoints, and carries out `save_total_limit`."""

from pathlib import Path
from typing import Any

from guard_agents.frontends.huggingface.state import BEST
from guard_agents.frontends.trainers.patching import replaced
from guard_agents.restore.trainer_checkpoints import TrainerCheckpoints


class Checkpoints:
    """The folders that the trainer saves, of which the guard decides when each may be deleted."""

    def __init__(self, trainer: Any, tracked: TrainerCheckpoints) -> None:
        self._trainer, self._tracked = trainer, tracked

    def save(self, save: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Wraps the trainer's method."""
        trainer, tracked = self._trainer, self._tracked
        limit, folder = trainer.args.save_total_limit, Path(trainer._get_output_dir(trial=trial))
        with replaced(trainer.args, save_total_limit=None):
            save(model, trial, *args, **kwargs)
        trainer.accelerator.wait_for_everyone()
        newest = str(folder / f"checkpoint-{trainer.state.global_step}")
        tracked.add(newest)
        if limit and limit > 0:
            saved = [
                path for path in tracked.listed(lambda: _oldest_first(folder)) if path not in tracked.held
            ]
            protected = {newest, str(Path(trainer.state.best_model_checkpoint or newest))}
            tracked.release(*[path for path in saved if path not in protected][: max(0, len(saved) - limit)])

    def forget_missing(self) -> None:
        state = self._trainer.state
        if state.best_model_checkpoint is None:
            return
        if self._tracked.exists(state.best_model_checkpoint):
            self._tracked.held.discard(str(Path(state.best_model_checkpoint)))
        else:
            vars(state).update(dict.fromkeys(BEST))


def _oldest_first(folder: Path) -> list[str]:
    """By time as the trainer does, and by step where the file system keeps no times."""
    ages = {
        str(path): (path.stat().st_mtime, int(step))
        for path in folder.glob("checkpoint-*")
        if (step := path.name.removeprefix("checkpoint-")).isdecimal() and path.is_dir()
    }
    return sorted(ages, key=ages.__getitem__)
