"""Where copies of the state outlive the process that made them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch

from guard.runs.copies import Label, Moment
from guard_agents.failover.model_copy import Block

Content = tuple[bytes, torch.Tensor | None]
"""What was packed, and the block with the model's tensors."""


class Role(NamedTuple):
    """A rank's part in keeping the state, as the last survey of the replicas found it."""

    has_replicas: bool = False
    holds_model: bool = False
    """It copies the model for the replicas on its host. A second one may do so too."""
    is_on_one_host: bool = True
    """No other host has its model."""
    every_model_has_replicas: bool = False
    stands_in_for: tuple[int, ...] = ()
    """The ranks on rank 0's host, if this is the first of its replicas on any other."""
    state_bytes: int = 0
    """Of all that it would have to save."""


class Offer(NamedTuple):
    """A survivor's live model, which is still as it was at the last handover."""

    label: Label
    copy: Callable[[], tuple[bytes, Block] | None]
    """Returns None if there is no room for the copy, or the training thread has gone on meanwhile."""


class Alarm(NamedTuple):
    """Why a survivor saves."""

    reason: str
    is_fatal: bool = True
    """The job is ending. Otherwise this rank may only be waiting for one that evaluates."""


class Source(ABC):
    """What earlier starts of the run have left. No method is a collective, and any may raise OSError."""

    @abstractmethod
    def labels(self) -> list[Label]:
        """At least this rank's own copies, and the models that go with them."""

    @abstractmethod
    def get(self, label: Label) -> Content:
        """Raises unless it is whole."""

    @abstractmethod
    def release(
        self, run_id: str, *, but_start: str | None = None, but_moment: Moment | None = None
    ) -> None: ...


class Store(ABC):
    """Takes this rank's copies. No method is a collective, and any may raise OSError."""

    outlives_ranks: ClassVar[bool]
    """Whether a copy of the model survives the rank that has made it."""

    @abstractmethod
    def assume(self, role: Role) -> None:
        """Learn this rank's role, after each survey."""

    @property
    @abstractmethod
    def keeps_models(self) -> bool:
        """Whether copies of the model are of use here. It is the same on all ranks."""

    @property
    @abstractmethod
    def trouble(self) -> str | None:
        """Why the latest copies have not left this host, if they have failed to."""

    @abstractmethod
    def hand_over(self, label: Label, payload: bytes) -> None:
        """Take a small copy, which then survives this process. It may wait for ever for a lost host."""

    @abstractmethod
    def vacate(self, label: Label) -> None:
        """Forget the copy of the model in this slot, whose block is about to be written to."""

    @abstractmethod
    def secure(self, label: Label, payload: bytes, block: Block) -> None:
        """Take a copy of the model. Leave the block alone while `is_securing`."""

    @property
    @abstractmethod
    def is_securing(self) -> bool:
        """Whether the last copy of the model is still on its way."""

    @abstractmethod
    def drop_models(self, run_id: str) -> None:
        """Give back the memory of the copies."""

    @abstractmethod
    def stand_by(self, rescue: Callable[[Alarm], None]) -> None:
        """Have this called on a thread when another rank is lost or hung, until `close`."""

    @abstractmethod
    def rescue(self, offer: Offer | None, alarm: Alarm) -> None:
        """Put the newest state within reach of the next start. One of the replicas' offers is taken."""

    @abstractmethod
    def after_checkpoint(self, run_id: str, *, is_final: bool) -> None:
        """Let go of what a checkpoint of this start has made useless."""

    @abstractmethod
    def close(self) -> None:
        """End a stretch of training."""
