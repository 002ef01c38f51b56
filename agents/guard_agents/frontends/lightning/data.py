"""Lightning's training loaders as a source for the guard's cursor."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from guard.errors import UsageError
from guard_agents.data.window_cursor import Source
from guard_agents.frontends.trainers.patching import replaced


class LightningData:
    """Sets the loaders up as Lightning would, and opens them for any epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit = trainer, trainer.fit_loop
        self._is_direct = False
        self._generator_states: dict[torch.Generator, torch.Tensor] = {}
        """Of the loaders' own generators, before the guard has drawn from them."""
        self._was_restarting = trainer.fit_loop.restarting
        self.is_restored = self._was_restarting and bool(self._fit._combined_loader_states_to_load)
        """Stateful loaders are where Lightning's own checkpoint left them."""

    def refuse_unsupported(self) -> None:
        if "dataloader_iter" in inspect.signature(self._trainer.lightning_module.training_step).parameters:
            raise UsageError(
                "the guard cannot replay a `training_step` that fetches from `dataloader_iter`: "
                "take `batch` instead"
            )

    def set_up(self, *, hidden: bool) -> Source:
        """Lightning opens the loaders to measure them. If they are `hidden`, it gets placeholders."""
        fit = self._fit
        load_states = fit._load_combined_loader_states
        with ExitStack() as stack:

            def hide_loaders() -> None:
                with replaced(fit, _restarting=self._was_restarting):
                    load_states()
                placeholders = [_of_same_length(loader) for loader in fit._combined_loader.flattened]
                stack.enter_context(replaced(fit._combined_loader, _flattened=placeholders))

            if hidden:
                stack.enter_context(replaced(fit, _load_combined_loader_states=hide_loaders))
            fit.setup_data()
        loaders = fit._combined_loader.flattened if fit._combined_loader is not None else []
        owners = [*loaders, *(getattr(loader, "sampler", None) for loader in loaders)]
        for generator in (getattr(owner, "generator", None) for owner in owners):
            if isinstance(generator, torch.Generator):
                self._generator_states[generator] = generator.get_state()
        return Source(
            self._loader_of,
            self._is_over,
            lambda: int(self._trainer.accumulate_grad_batches),
            lazy=True,
            one_shot=any(isinstance(loader, Iterator) for loader in loaders),
        )

    def hand_back(self, *, hidden: bool) -> None:
        """Leave the loaders as Lightning's own loop expects them, since the guard could not start."""
        for generator, state in self._generator_states.items():
            generator.set_state(state)
        if hidden:
            iter(self._fit._data_fetcher)  # it is still open on the placeholders

    def _loader_of(self, epoch: int) -> Any:
        fit = self._fit
        if self._trainer.reload_dataloaders_every_n_epochs and epoch < fit._last_train_dl_reload_epoch:
            fit._last_train_dl_reload_epoch = float("-inf")  # a rollback has gone to before these loaders
            fit.setup_data()
        combined = fit._combined_loader
        first = combined.flattened[0]
        self._is_direct = combined.iterables is first and _length(first) is not None
        if self._is_direct:
            return first
        for loader in combined.flattened:
            for sampler in (
                getattr(loader, "sampler", None),
                getattr(getattr(loader, "batch_sampler", None), "sampler", None),
            ):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)  # type: ignore[union-attr]
        return _Fetching(fit._data_fetcher)

    def _is_over(self, offset: int) -> bool:
        fit = self._fit
        return bool(offset >= fit.max_batches or (not self._is_direct and fit._data_fetcher.done))


class _Fetching:
    """Several loaders, or one of unknown length, go through Lightning's fetcher, which reads ahead."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher = fetcher

    def __iter__(self) -> Iterator[Any]:
        iter(self._fetcher)
        return (batch for batch, _, _ in iter(self._fetcher.__next__, None))


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _of_same_length(loader: Any) -> Any:
    length = _length(loader)
    return iter(()) if length is None else range(length)
