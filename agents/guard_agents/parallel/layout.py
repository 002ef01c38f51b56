"""What one way of spreading a model over ranks has to tell the guard, and to do for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch.optim import Optimizer

from guard_agents.comm.collectives import Collectives
from guard_agents.model.watched import Watched


class Placement(NamedTuple):
    """Where a parameter lives."""

    replicas: tuple[int, ...]
    """The ranks that hold the same values as this one, itself included."""
    shards: int = 1
    """Into how many parts it is split."""
    is_averaged: bool = True
    """A collective keeps the replicas equal. Else they are so only if they compute the same."""


class KnownNorm(NamedTuple):
    """The whole model's gradient norm, where the layout has computed it."""

    total: float
    clipped: float
    """As the optimizer gets the gradients."""


class OwnScaling(NamedTuple):
    """What a layout that does a GradScaler's work did in a step."""

    scale: float | None
    skipped: bool
    """It found the gradients non-finite, and made no update."""


@dataclass
class BackwardHooks:
    """Around each backward pass whose gradients are averaged."""

    after_own_work: Callable[[], None] = lambda: None
    """From here on the rank mostly waits for the others."""
    behind_barrier: Callable[[Callable[[], None]], None] = lambda work: work()
    """Runs what a layout does inside the script's backward pass."""
    reads_own_gradients: bool = True
    """Whether `own_gradient_norms` is wanted of this step."""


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
    owns_weights = False
    """It keeps master weights of its own, so the model's can be neither cast nor pruned."""
    splits_gradients = False
    """A rank sees only a part of the gradients, so that it alone may find them bad."""
    steps_together = True
    """Whether every rank steps an optimizer when one does, so that they may wait for each other there."""
    peers: tuple[int, ...] | None = None
    """The ranks that hold the same layers as this one, if not all do."""
    may_come_later = False
    """The script may set it up between `guard.watch` and training."""

    @classmethod
    def find(cls, watched: Watched, ranks: Collectives) -> Self | None:
        """None unless the watched objects are laid out this way."""
        raise NotImplementedError

    def placements(self) -> dict[str, Placement]:
        """By key, of the parameters that it knows about."""
        return {}

    def describe(self) -> dict[str, Any]:
        """What a reader of a checkpoint needs, to put the whole model together."""
        return {}

    def attach(self, backward: BackwardHooks) -> None:
        """Training begins. It calls the hooks if it can tell those moments."""

    def detach(self) -> None:
        """Training ends."""

    def begin_step(self) -> None: ...

    def end_step(self) -> None:
        """The step ran to its end on this rank."""

    def join_after_error(self) -> None:
        """The step raised on this rank."""

    def reset_after_error(self) -> None:
        """The step raised on some rank."""

    def forget_gradients(self) -> None:
        """Drop what a failed step has left in the `carried_state`, unless a sound one was loaded since."""

    def carried_state(self) -> dict[str, Any]:
        """Return what it carries from step to step on this rank. The tensors are the live ones."""
        return {}

    def load_carried_state(self, state: dict[str, Any]) -> None:
        """Put a copy of `state` in place. It holds the entries of all layouts, and may lack this one's."""

    def why_resume_is_inexact(self) -> str | None:
        """After a resume, return a clause that says which of the `carried_state` has not come back."""
        return None

    def set_precision(self, dtype: torch.dtype | None) -> None:
        """Compute in `dtype` wherever the user chose half precision. None gives their choice back."""

    def weights_were_cast(self) -> None: ...

    def needs_warm_up(self, updates: int) -> bool:
        """Whether a throwaway step must come first, for the next to have the bits of an unbroken run."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """What it has learnt in training and needs after a resume. It is equal on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`state` holds the entries of all layouts, and may lack this one's."""

    def known_norm(self, optimizer: Optimizer) -> KnownNorm | None:
        """Just before this optimizer's update."""
        return None

    def own_scaling(self) -> OwnScaling | None:
        """After a step."""
        return None

    def has_trained_alone(self) -> bool:
        """Tell whether the script has made an update with the averaging switched off."""
        return False

    def may_skip_averaging(self) -> bool:
        """Tell whether code of the script's choosing decides what is averaged, as in post-local SGD."""
        return False

    def own_gradient_norms(self) -> list[float] | None:
        """Of each tensor in the last step on this rank, before the averaging spread any fault."""
        return None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Forward passes inside leave no trace in the next step."""
        yield
