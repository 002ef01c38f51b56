"""Samples of the weights and the optimizer state, and what has changed between two of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import chain, compress, repeat
from operator import methodcaller
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from guard_agents.comm.waits import Fetch, Waiter
from guard_agents.model.engines import partition_of
from guard_agents.model.user_masks import user_masks
from guard_agents.model.watched import Watched, parameters_of
from guard_agents.tensors.shards import local
from guard_agents.tensors.spot_samples import SPOTS, SpotReader, spot_count
from guard_agents.tensors.terms import Term, as_term
from guard_agents.torch_internals.modules import own_buffers
from guard_agents.torch_internals.tensors import versions

_STATE_TENSORS_SAMPLED = 4


class Place(Enum):
    """Where in the loop something changed the state."""

    UPDATE = auto()
    STEP = auto()
    """In the step function, so a replay makes the write again."""
    BODY = auto()
    """In the body of the loop, or perhaps there, so no replay makes it again."""


class Tensors:
    """The weights that are sampled, sorted by who is meant to change them."""

    def __init__(self, watched: Watched) -> None:
        self.index = watched.parameters
        self.trained: list[torch.Tensor] = []
        self.followers: list[torch.Tensor] = []
        """No optimizer trains these. They are averages, teachers and frozen weights."""
        optimized = {id(weight) for each in watched.optimizers.values() for weight in parameters_of(each)}
        # An engine fills these from its own weights, after the update and whatever the script has written.
        refilled = {
            id(partition_of(weight))
            for engine in watched.engines
            for weight in engine.model.parameters()
            if weight.requires_grad
        }
        for weight in watched.parameters.values():
            if weight.requires_grad and (id(weight) in optimized or not optimized):
                self.trained.append(weight)
            elif id(weight) not in refilled:
                self.followers.append(weight)
        self.weights = [*self.trained, *self.followers]
        parts = [*watched.optimizers.values(), *watched.optimizers_and_parts()]
        self.optimizers = [part for part in dict.fromkeys(parts) if hasattr(part, "state")]
        """A container keeps its state in the optimizers inside it."""
        self.follower_spots = spot_count(self.followers)
        self._mask_slots = [(found.module, f"{found.name}_mask") for found in user_masks(watched)]

    @cached_property
    def trained_spots(self) -> torch.Tensor:
        """How many elements of a sample come from each trained weight. They are its first ones."""
        return torch.tensor([spot_count([weight]) for weight in self.trained], device="cpu")

    def sampled(self) -> list[torch.Tensor]:
        """Return the trained weights and their masks, and after them the followers."""
        if not self._mask_slots:
            return self.weights
        masks = [own_buffers(module).get(name) for module, name in self._mask_slots]
        return [*self.trained, *(mask for mask in masks if mask is not None), *self.followers]


class Mark(NamedTuple):
    """The state at one moment."""

    tensors: Tensors
    """It is another object once the model has changed its form."""
    on_device: torch.Tensor
    """Some elements of each weight, and after them of a few tensors of optimizer state."""
    on_host: Fetch
    """The same. It is there after the step's one wait."""
    weight_spots: int
    weight_versions: list[int]
    moment_versions: list[int]

    @property
    def weights(self) -> torch.Tensor:
        return self.on_host.result()[: self.weight_spots]

    @property
    def moments(self) -> torch.Tensor:
        return self.on_host.result()[self.weight_spots :]


class StateSampler:
    """Takes marks of the watched objects, without waiting for the device."""

    def __init__(self, watched: Watched, waiter: Waiter) -> None:
        self._watched = watched
        self._waiter = waiter
        self._reader = SpotReader()
        self._tensors: Tensors | None = None

    def mark(self) -> Mark:
        watched = self._watched
        if self._tensors is None or self._tensors.index is not watched.parameters:
            self._tensors = Tensors(watched)
        moments = _tensors_in_state(self._tensors.optimizers)
        sampled_moments = [moment for moment in moments[:_STATE_TENSORS_SAMPLED] if moment.dim()]
        spots, sizes = self._reader.read(self._tensors.sampled() + sampled_moments)
        return Mark(
            self._tensors,
            spots,
            self._waiter.fetch(spots),
            sum(sizes[: len(sizes) - len(sampled_moments)]),
            versions(self._tensors.weights),
            versions(moments),
        )


def _tensors_in_state(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    """It runs twice for every update, so no line of Python runs for each tensor."""
    states = chain.from_iterable(optimizer.state.values() for optimizer in optimizers)
    values = list(chain.from_iterable(map(methodcaller("values"), states)))
    return list(compress(values, map(isinstance, values, repeat(torch.Tensor))))


class Moves(NamedTuple):
    """The longest way that any sampled weight has gone."""

    trained: float
    followers: float


@dataclass
class Gap:
    """The time between two marks."""

    before: Mark
    after: Mark
    place: Place

    @property
    def changes_form(self) -> bool:
        before, after = self.before, self.after
        return before.tensors is not after.tensors or before.weight_spots != after.weight_spots

    @property
    def _looks_alike(self) -> bool:
        """Whether all is equal that the host knows with no wait."""
        before, after = self.before, self.after
        return (
            not self.changes_form
            and before.weight_versions == after.weight_versions
            and before.moment_versions == after.moment_versions
            and before.on_device.shape == after.on_device.shape
            and before.on_device.device == after.on_device.device
        )

    @cached_property
    def moves(self) -> torch.Tensor:
        """How far each sampled weight has moved. NaN and inf are faults, so they count as no move."""
        return (self.after.weights - self.before.weights).abs().nan_to_num(0.0, 0.0, 0.0)

    @cached_property
    def longest_moves(self) -> Moves:
        if self.changes_form or _same_bits(self.before.weights, self.after.weights):
            return Moves(0.0, 0.0)
        border = len(self.moves) - self.after.tensors.follower_spots
        parts = self.moves.tensor_split([border])
        longest = [part.max() if len(part) else part.new_zeros(()) for part in parts]
        return Moves(*torch.stack(longest).tolist())

    @property
    def furthest(self) -> float:
        return max(self.longest_moves)

    def doubt(self) -> Term:
        """Return a term that is zero unless this may turn out to have a write. The host does not wait."""
        if not self._looks_alike:
            return True
        before, after = self.before.on_device, self.after.on_device
        return as_term((before.view(torch.int32) != after.view(torch.int32)).any())

    @property
    def has_write(self) -> bool:
        if self._looks_alike and torch.equal(self.before.on_host.result(), self.after.on_host.result()):
            return False  # NaN is unequal to itself, and is found unchanged below
        return self.changes_form or self.furthest > 0 or self.has_unmeasured_write

    @property
    def spares_the_weights(self) -> bool:
        is_same_version = self.before.weight_versions == self.after.weight_versions
        return not self.changes_form and is_same_version and not self.furthest

    @cached_property
    def has_unmeasured_write(self) -> bool:
        """Whether optimizer state has changed, or a few weights that lie between the sampled ones."""
        before, after = self.before, self.after
        if self.changes_form:
            return False
        if before.moment_versions != after.moment_versions:
            return True
        if not _same_bits(before.moments, after.moments):
            return True
        if before.weight_versions == after.weight_versions or self.furthest:
            return False
        pairs = zip(after.tensors.weights, before.weight_versions, after.weight_versions, strict=True)
        written = [weight for weight, old, new in pairs if old != new]
        # A script that swaps an average in for an evaluation, and out again, writes to all its weights.
        is_swap = len(written) >= len(after.tensors.trained)
        return not is_swap and any(local(weight).numel() > SPOTS for weight in written)


def _same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    return torch.equal(left.view(torch.int32), right.view(torch.int32))
