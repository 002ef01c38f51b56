"""Where copies of the state outlive the process that made them."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from guard.runs.copies import Label, Moment
from guard_agents.failover.model_copy import Block

Content = tuple[bytes, torch.Tensor | None]
"""What was packed, and the block with the model's tensors."""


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

    @abstractmethod
    def hand_over(self, label: Label, payload: bytes) -> None:
        """A small copy. Once this has returned, it survives the death of this process."""

    @abstractmethod
    def volunteer(self, label: Label) -> bool:
        """Whether this rank is the first of its replicas to offer the model."""

    @abstractmethod
    def rescue(self, label: Label, payload: bytes, block: Block) -> None:
        """The last thing that a survivor does."""

    def stand_by(self, rescue: Callable[[], None]) -> None:  # noqa: B027 (optional)
        """Have this called on a thread when the launcher finds another rank lost."""

    def close(self) -> None: ...  # noqa: B027 (optional)
