"""Rules for trained weights that do not move."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from guard.records import Incident, Kind
from guard_agents.audits.finding import calling_line, finding
from guard_agents.audits.movement.track import LOOKS, Track, look_at
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.step.runner import StepResult
from guard_agents.tensors.norms import HALF_TYPES
from guard_agents.torch_internals.optimizers import takes_hooks

_FEWEST_UPDATES = 10
_LEAST_MOVING_SHARE = 0.1
_MOST_DIGESTS = 8
"""For each optimizer. Each reads a whole matrix."""


class TrainedWeights:
    """Follows the weights through one window, as each optimizer finds them just before its update.

    By then a script that keeps exact weights beside rounded ones has put the exact ones back.
    """

    def __init__(self, watched: Watched, *, with_masters: bool, safely: Callable[..., Any]) -> None:
        self._watched = watched
        self._safely = safely
        self._tracks = {
            key: Track(weight)
            for key, weight in watched.parameters.items()
            if weight.requires_grad and watched.in_a_model(key) and weight.layout is torch.strided
            if not (with_masters and weight.dtype in HALF_TYPES)
        }
        self._looked_at: set[int] | None = None
        """The optimizers that have had the present look."""
        self._updates = Counter[int]()
        """For each weight, those in which it had a gradient."""
        self._rates: list[float] = []
        self._moved_by_update: set[str] = set()
        self._line: str | None = None
        self._hooks = ExitStack()

    def begin_look(self) -> None:
        self._looked_at = set()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._looked_at is None or id(optimizer) in self._looked_at:
            return
        self._looked_at.add(id(optimizer))
        keys = (self._watched.key_of.get(id(weight), "") for weight in parameters_of(optimizer))
        tracks = {key: self._tracks[key] for key in keys if key in self._tracks}
        tracks = {key: track for key, track in tracks.items() if len(track.samples) < LOOKS}
        look_at(list(tracks.values()))
        still = [key for key, track in tracks.items() if self._is_a_still_matrix(key, track)][:_MOST_DIGESTS]
        for key in still:
            tracks[key].digests.append(tracks[key].digest())
        if still and takes_hooks(optimizer):
            self._line = calling_line()
            hook = optimizer.register_step_post_hook(lambda *_: self._safely(self._after_update, still))
            self._hooks.enter_context(hook)

    def after_step(self, result: StepResult) -> None:
        self.close()
        self._rates.append(1.0 if result.verdict.lr is None else result.verdict.lr)
        for reading in result.context.gradients.values():
            fed = zip(reading.parameters, reading.norms, strict=True)
            self._updates.update(id(weight) for weight, norm in fed if norm)

    def close(self) -> None:
        self._hooks.close()

    def written_back(self, step: int) -> list[Incident]:
        """Find matrices that each update moves, and the script then rounds back to where they were."""
        keys = [
            key
            for key, track in self._updated().items()
            # A clamp may hold all of a small matrix at its two limits.
            if key in self._moved_by_update and track.stood_still and len(track.samples[0].unique()) > 2
        ]
        text = (
            f"no element of {{}} has changed in {len(self._rates)} steps, since the script writes the old "
            "values back after each update, as rounding or quantizing them in place does"
        )
        advice = "Keep the weights in full precision, and round a copy of them in the forward pass"
        return finding(self._watched, step, Kind.LOST_UPDATES, keys, text, advice, self._line)

    def rounded_away(self, step: int) -> list[Incident]:
        """Find half-precision weights whose updates are too small to change them."""
        if not (self._rates and 0 < self._rates[-1] <= self._rates[0]):
            return []  # a warm-up
        keys = [key for key, track in self._updated().items() if self._is_stuck_in_half(key, track)]
        text = f"the updates of {{}} rounded away in the last {len(self._rates)} steps"
        advice = "They are too small for half precision: keep the weights in fp32, and use `autocast`"
        return finding(self._watched, step, Kind.LOST_UPDATES, keys, text, advice)

    def _updated(self) -> dict[str, Track]:
        """Return the tracks of the weights that had gradients and a learning rate."""
        groups = [group for each in self._watched.optimizers.values() for group in each.param_groups]
        held = {id(weight) for group in groups if group.get("lr") == 0 for weight in group["params"]}
        return {
            key: track
            for key, track in self._tracks.items()
            if track.is_complete and id(track.tensor()) not in held
            if self._updates[id(track.tensor())] >= _FEWEST_UPDATES
        }

    def _is_stuck_in_half(self, key: str, track: Track) -> bool:
        if track.dtype not in HALF_TYPES or key in self._moved_by_update or not len(track.moved):
            return False
        if self._watched.parameters[key].dim() == 1:
            return float(track.moved.float().mean()) < _LEAST_MOVING_SHARE
        return track.stood_still

    def _is_a_still_matrix(self, key: str, track: Track) -> bool:
        if len(track.samples) < 2 or len(track.samples[0]) != len(track.samples[-1]) or track.moved.any():
            return False
        is_table = isinstance(self._watched.owner(key), nn.Embedding)  # few of its rows are in use
        return self._watched.parameters[key].dim() > 1 and not is_table

    def _after_update(self, keys: list[str]) -> None:
        tracks = self._tracks
        self._moved_by_update.update(key for key in keys if tracks[key].digest() != tracks[key].digests[-1])
