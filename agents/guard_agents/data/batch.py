"""A batch that can be given to the step more than once."""

from typing import Any

import torch

from guard_agents.data.unreadable import Unreadable
from guard_agents.tensors.trees import cloned, copy_tree, same, tensors_in
from guard_agents.torch_internals.tensors import versions


class Batch:
    """The step's argument, kept as it was fetched for any later run of the same step."""

    unreadable: Unreadable | None = None
    """Set if this rank's loader raised for it, or for one of its parts."""

    def __init__(self, value: Any, protect: bool) -> None:
        self._unused: list[Any] = [value]
        self._copy = _twin if protect else same
        self.pristine = copy_tree(value, self._copy, same)
        self._tensors = [tensor for _, tensor in tensors_in(value)] if protect else []
        self._versions = versions(self._tensors)

    def take(self) -> Any:
        """The user's own object the first time, and then copies."""
        return self._unused.pop() if self._unused else self.copy()

    def copy(self) -> Any:
        return copy_tree(self.pristine, self._copy, same)

    @property
    def was_written_to(self) -> bool:
        return versions(self._tensors) != self._versions


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    return cloned(tensor).requires_grad_(tensor.requires_grad)
