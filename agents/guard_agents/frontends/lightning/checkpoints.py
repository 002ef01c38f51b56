"""Tracks Lightning's checkpoints, and keeps `ModelCheckpoint`'s ranking true to the files."""

from typing import Any

from guard_agents.frontends.saving import least_size_of, save_giving_way
from guard_agents.frontends.trainers.patching import wrapped
from guard_agents.restore.trainer_checkpoints import TrainerCheckpoints


class Checkpoints:
    """The files that Lightning saves, of which the guard decides when each may be deleted."""

    def __init__(self, trainer: Any, tracked: TrainerCheckpoints, saver_type: type) -> None:
        self._trainer, self._tracked, self._saver_type = trainer, tracked, saver_type
        tracked.delete = trainer.strategy.remove_checkpoint

    def save(self, save: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Wraps the trainer's method."""
        with wrapped(self._trainer.strategy.checkpoint_io, save_checkpoint=_write):
            save(filepath, *args, **kwargs)
        is_written = type(self._trainer.strategy.checkpoint_io).__name__ != "AsyncCheckpointIO"
        self._tracked.add(str(filepath), validate=is_written)

    def remove(self, filepath: Any) -> None:
        """Replaces the strategy's method."""
        self._tracked.release(str(filepath))

    def forget_missing(self) -> None:
        for callback in self._trainer.callbacks:
            if isinstance(callback, self._saver_type):
                self._rank_again(callback)

    def _rank_again(self, saver: Any) -> None:
        tracked = self._tracked
        best = {path: score for path, score in saver.best_k_models.items() if tracked.exists(path)}
        if len(best) < len(saver.best_k_models):
            ranked = sorted(best, key=lambda path: float(best[path]), reverse=saver.mode == "max") or [""]
            saver.best_k_models, saver.best_model_score = best, best.get(ranked[0])
            saver.best_model_path, saver.kth_best_model_path = ranked[0], ranked[-1]
        elif saver.best_model_path and not tracked.exists(saver.best_model_path):
            saver.best_model_path = tracked.newest() or ""
        tracked.held -= {*best, saver.best_model_path}


def _write(write: Any, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Lightning has `torch.save` write to memory, and makes the file itself."""
    return save_giving_way(
        path, lambda: write(checkpoint, path, *args, **kwargs), lambda: least_size_of(checkpoint)
    )
