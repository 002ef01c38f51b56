"""What one way of spreading a model over ranks has to tell the guard, and to do for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import torch

from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched


class Placement(NamedTuple):
    """Where a parameter lives."""

    replicas: tuple[int, ...]
    """The ranks that hold the same values as this one, itself included."""
    is_shard: bool = False
    """Other ranks hold other parts of it."""


class Layout:
    """One kind of parallelism that the job uses. The defaults are those of a kind that needs nothing."""

    has_loss = True
    """Whether this rank's step computes the loss."""
    joins_after_error = True
    """Whether a rank whose step raised can stand in for the collectives that the others still wait in."""
    casts_inputs = False
    """It casts weights and inputs to its own precision."""
    holds_weights = False
    """It has to be made anew when the weights are cast."""

    @classmethod
    def find(cls, watched: Watched, ranks: Collectives) -> Self | None:
        """None unless the watched objects are laid out this way."""
        raise NotImplementedError

    def placements(self) -> dict[str, Placement]:
        """By key, of the parameters that it knows about."""
        return {}

    def attach(self) -> None:
        """Training begins."""

    def detach(self) -> None:
        """Training ends."""

    def begin_step(self) -> None: ...

    def end_step(self) -> None:
        """The step ran to its end on this rank."""

    def join_after_error(self) -> None:
        """The step raised on this rank."""

    def reset_after_error(self) -> None:
        """The step raised on some rank."""

    def set_precision(self, dtype: torch.dtype | None) -> None:
        """Compute in `dtype` wherever the user chose half precision. None gives their choice back."""

    def weights_were_cast(self) -> None: ...

    def needs_warm_up(self, updates: int) -> bool:
        """Whether a throwaway step must come first, for the next to have the bits of an unbroken run."""
        return False

    def backward_done_at(self) -> float | None:
        """When this rank's own backward pass ended, and it began to wait for the others."""
        return None

    def own_gradient_norm(self) -> float | None:
        """Of the last step on this rank, before the averaging spread any fault."""
        return None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Forward passes inside leave no trace in the next step."""
        yield
