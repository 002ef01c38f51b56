"""One update of a Lightning module: the epoch loop's own `advance`, left before the last batch's end."""

from typing import Any, NamedTuple

import torch

from guard.errors import UsageError
from guard_agents.data.window import MicroBatches
from guard_agents.frontends.lightning.state import Counters
from guard_agents.frontends.trainers.patching import LeaveLoop, replaced, wrapped
from guard_agents.tensors.trees import cloned, copy_tree, same


class BatchEnd(NamedTuple):
    """The arguments of `on_train_batch_end`."""

    outputs: Any
    batch: Any
    batch_idx: int


class _Fetched:
    """A data fetcher that gives one batch."""

    def __init__(self, batch: Any, done: bool) -> None:
        self._batch, self.done = batch, done

    def __next__(self) -> tuple[Any, int, int]:
        return self._batch, 0, 0


class LightningStep:
    """Runs one update, and finds its loss."""

    def __init__(self, trainer: Any, counters: Counters, callback_type: type) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._counters = counters
        self._first_callback = callback_type()
        self._first_callback.on_train_batch_end = self._on_batch_end
        self._losses: list[torch.Tensor] = []
        self._last_loss: Any = 0.0
        self._runs_batch_end = False
        self.end: BatchEnd | None = None
        """Of the last run's last batch. None if the module ended the epoch in `on_train_batch_start`."""

    def run(self, batches: MicroBatches, *, is_rerun: bool) -> Any:
        """Except in a rerun, all batches but the last end as usual, with their hooks and any validation."""
        trainer, loop, window = self._trainer, self._loop, batches.window
        self._counters.move_to_batch(window.epoch, window.offset)
        self._losses, steps_before, count = [], trainer.global_step, 0
        with (
            replaced(trainer, callbacks=[self._first_callback, *trainer.callbacks]),
            wrapped(trainer.strategy, backward=self._noting_loss),
        ):
            for count, (batch, is_last) in enumerate(batches.as_fetched(), 1):  # noqa: B007
                self._runs_batch_end, self.end = not (is_rerun or is_last), None
                fetched = _Fetched(batch, done=is_last and window.ends_epoch)
                try:
                    loop.advance(fetched)
                    loop.on_advance_end(fetched)
                except LeaveLoop:
                    trainer.lightning_module._current_fx_name = None
                    if not is_last:
                        loop.batch_progress.increment_completed()
                except StopIteration:
                    self.end = None
                    break
        return self._loss(count, has_updated=trainer.global_step != steps_before)

    def _noting_loss(self, backward: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Under manual optimisation, `training_step` seldom returns its loss."""
        self._losses.append(loss.detach().float().mean())
        return backward(loss, *args, **kwargs)

    def _on_batch_end(self, trainer: Any, module: Any, *arguments: Any) -> None:
        self.end = BatchEnd(*arguments)
        # Hooks may hold collectives, so on several ranks none can be left out on one rank's word.
        is_bad = (
            self._runs_batch_end
            and trainer.world_size == 1
            and not all(map(torch.isfinite, self._losses[-1:]))
        )
        if is_bad or not self._runs_batch_end:
            raise LeaveLoop

    def _loss(self, count: int, *, has_updated: bool) -> Any:
        outputs = self.end.outputs if self.end else None
        if self._losses:
            # Lightning divides by the full count, also in an epoch's shorter last step.
            share = self._trainer.accumulate_grad_batches / count
            self._last_loss = sum(self._losses[1:], self._losses[0]) * share
        elif outputs and outputs.get("loss") is not None:
            self._last_loss = copy_tree(outputs["loss"], cloned, same)  # a CUDA graph would overwrite it
        elif has_updated and not self._trainer.lightning_module.automatic_optimization:
            raise UsageError(
                "the guard cannot see this module's loss: call `self.manual_backward(loss)`, "
                "or return the loss from `training_step`"
            )
        elif not torch.as_tensor(self._last_loss).isfinite():
            self._last_loss = 0.0
        return self._last_loss
