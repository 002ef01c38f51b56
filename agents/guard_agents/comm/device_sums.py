"""Sums over the ranks that stay on the GPU, made on the job's own NCCL group.

A communicator of the guard's own would take half a gigabyte that torch's allocator does not know of.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from guard_agents.tensors.terms import Term, as_vector
from guard_agents.torch_internals import distributed as distributed_state

_TRAILER = 2
"""Each vector ends in a count of the ranks, and one of those that are leaving."""


class DeviceSums:
    """Queues all-reduces among the job's own collectives, so every rank has to make each one.

    The job's group cannot be aborted. So a rank that leaves the guard's groups goes on with these sums to the
    end of the step, and the others read in them that it has left.
    """

    def __init__(self, device: torch.device, size: int) -> None:
        self._device = device
        self._size = size
        self.is_open = False
        """Whether the ranks have agreed to use these sums. It is equal on all of them."""
        self.is_leaving = False
        self.collectives_started = 0
        """How many of the default group's collectives were these."""

    @property
    def can_open(self) -> bool:
        """Whether the script has given the default group a communicator on this rank."""
        is_on_gpus = self._size > 1 and self._device.type == "cuda"
        return is_on_gpus and distributed_state.has_nccl_communicator(self._device)

    def start(self, terms: Sequence[Term]) -> torch.Tensor:
        """Queue the sum. The result begins with the sums of the terms. Once read, it goes to `checked`."""
        vector = as_vector([*terms, 1.0, self.is_leaving], self._device)
        before = distributed_state.collectives_started()
        dist.all_reduce(vector)
        self.collectives_started += distributed_state.collectives_started() - before
        return vector

    def checked(self, values: list[float]) -> list[float]:
        """Return the sums of the terms, or raise if some rank was in a collective of the script's."""
        if values[-_TRAILER] != self._size:
            self.is_open = False
            raise dist.DistBackendError(
                "the ranks are out of step: the guard's all-reduce has met another collective. "
                "Check that every rank runs the same collectives in each step"
            )
        return values[:-_TRAILER]

    def close_if_left(self, values: list[float]) -> None:
        """Call this with the last sum of a step. It raises as gloo does if a rank has left."""
        if values[-1]:
            self.is_open = False
            if not self.is_leaving:
                raise dist.DistBackendError("a rank has left the guard's process groups")
