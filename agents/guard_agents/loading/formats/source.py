"""What every format's reader returns."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor that is still in its file. Tied weights are one LazyTensor under several keys."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    """Raises CheckpointError if the bytes fail their checksum."""
    stream: Callable[[], Iterable[torch.Tensor]] | None = None
    may_be_non_finite: bool = False
    """Its writer vouched for that."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "LazyTensor":
        return cls(tensor.dtype, tuple(tensor.shape), lambda: tensor)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def blocks(self) -> Iterable[torch.Tensor]:
        """All the elements, in no set order. A block is valid only until the next is asked for."""
        return self.stream() if self.stream else [self.read()]


@dataclass
class OpenCheckpoint:
    """An open checkpoint of any format: a tree whose tensors are read on demand."""

    format: str
    tree: Any
    verify_rest: Callable[[], None]
    """Checks the bytes that have not been read."""
    ordered: bool = True
    """The keys are in the order of the `state_dict` that was saved."""
    unwrapped: bool = False
    """The keys are known to be free of wrappers."""
    masks: dict[str, dict[str, LazyTensor]] = field(default_factory=dict)
    """The guard's own pruning masks, by the model's place in the tree and then by key."""
    warnings: list[str] = field(default_factory=list)
    stages: list[Any] = field(default_factory=list)
    """Of a pipeline, the trees that `tree` is joined from."""

    def tree_for(self, keys: Iterable[str]) -> Any:
        """The stage whose model has just these keys, or else the whole."""
        wanted = set(keys)
        return next((each for each in self.stages if wanted in map(set, each["models"].values())), self.tree)


def realize(value: Any) -> Any:
    """The value with its tensors read."""
    if isinstance(value, LazyTensor):
        return value.read()
    if type(value) is dict:
        return {key: realize(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(realize, value))
    return value


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
