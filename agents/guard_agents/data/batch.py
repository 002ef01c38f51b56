"""A batch that can be given to the step more than once."""

import copy
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch

from guard_agents.data.provenance import UNKNOWN, Provenance
from guard_agents.data.unreadable import Unreadable
from guard_agents.tensors.trees import cloned, copy_tree, same, tensors_in
from guard_agents.torch_internals.tensors import versions


class Part(NamedTuple):
    """One batch of the loader's, of which a step has several under accumulation."""

    value: Any
    indices: Sequence[Any] = ()
    """Of its rows in the dataset, where those are proven."""


class Batch:
    """The step's argument, kept as it was fetched for any later run of the same step."""

    unreadable: Unreadable | None = None
    """Set if this rank's loader raised for it, or for one of its parts."""

    def __init__(
        self, value: Any, protect: bool, sources: Sequence[Provenance] = (UNKNOWN,), *, is_list: bool = False
    ) -> None:
        """`sources` has an entry for each part. `is_list`: the step gets a list of the parts."""
        self._sources = sources
        self._is_list = is_list
        self._unused: list[Any] = [value]
        self._copy = _twin if protect else same
        self.pristine = self._copy_of(value)
        self._tensors = [tensor for _, tensor in tensors_in(value)] if protect else []
        self._versions = versions(self._tensors)

    def take(self) -> Any:
        """The user's own object the first time, and then copies."""
        return self._unused.pop() if self._unused else self.copy()

    def copy(self) -> Any:
        return self._copy_of(self.pristine)

    def leave_the_source(self) -> None:
        """Hand out only copies from now on. Call this before the source is read on ahead of the step.

        A source may fill the same tensors for each batch.
        """
        if self._copy is same:
            self._copy = _twin
            self.pristine = self._copy_of(self.pristine)
        if self._unused:
            self._unused = [self.copy()]
            self._tensors = [tensor for _, tensor in tensors_in(self._unused[0])]
            self._versions = versions(self._tensors)

    @property
    def parts(self) -> list[Part]:
        """It may compare the whole batch with its samples, so it is for a diagnosis."""
        values = self.pristine if self._is_list else [self.pristine]
        pairs = zip(values, self._sources, strict=True)
        return [Part(value, source.indices_of_rows(value)) for value, source in pairs]

    def made_of(self, part: Any) -> Any:
        """An argument for the step that has `part` in the place of each of its parts."""
        return [self._copy_of(part) for _ in self._sources] if self._is_list else self._copy_of(part)

    @property
    def was_written_to(self) -> bool:
        return versions(self._tensors) != self._versions

    def _copy_of(self, value: Any) -> Any:
        return copy_tree(value, self._copy, self._copy_of_record)

    def _copy_of_record(self, value: Any) -> Any:
        """Only a dataclass is known to be safe to copy. Any other object may hold a file or an iterator."""
        if isinstance(value, type) or not is_dataclass(value):
            return value
        twin = copy.copy(value)
        for field in fields(value):
            if hasattr(value, field.name):
                object.__setattr__(twin, field.name, self._copy_of(getattr(value, field.name)))
        return twin


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    return cloned(tensor).requires_grad_(tensor.requires_grad)
