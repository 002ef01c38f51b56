"""The contract for a library's wrapper that holds a model and its optimizer, and makes the update itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from guard_agents.libraries import adapters_of
from guard_agents.tensors.shards import Shard


class Engine(ABC):
    """One such wrapper. The guard watches its parts in its place."""

    wrapper: Any
    """The module that the script holds."""
    model: nn.Module
    optimizer: Optimizer
    """The one whose step hooks run. It may hold partitions, and not the model's weights."""
    scheduler: Any
    """The one that it steps itself, or None."""

    @classmethod
    @abstractmethod
    def among(cls, things: Iterable[Any] | None) -> Sequence[Self]:
        """Return the engines that train, among these objects or among all that is alive."""

    @staticmethod
    @abstractmethod
    def partition_of(parameter: Any) -> torch.Tensor | None:
        """Return this rank's part of a parameter, if the parameter itself is empty or a passing copy."""

    @staticmethod
    @abstractmethod
    def flat_shard(parameter: Any) -> Shard | None:
        """Return that part without its padding, sharing its memory."""

    @abstractmethod
    def parts(self, name: str, *, with_schedule: bool) -> dict[str, Any]:
        """Return what is to be watched. Without the schedule, that is no scheduler and no count of steps."""

    @abstractmethod
    def machinery(self) -> list[Any]:
        """Return the wrapper and its optimizers, all of whose state is in the parts."""

    @abstractmethod
    def holds(self, thing: Any) -> bool:
        """Tell whether the parts cover this object, so that it is not watched by itself."""

    @abstractmethod
    def refuse_without_engine(self, things: Iterable[Any]) -> None:
        """Raise a `UsageError` if one of these cannot be watched unless the engine is."""

    @abstractmethod
    def unsupported(self) -> list[str]:
        """Return the features in use under which the guard's promises would not hold."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def trained_weights(self) -> int: ...

    @abstractmethod
    def updates_so_far(self) -> int: ...

    @property
    @abstractmethod
    def partitions_weights(self) -> bool:
        """Whether the model's parameters are only placeholders between steps."""

    @abstractmethod
    def release_gathered(self) -> None:
        """Drop the whole copies of partitioned weights, which a restore would leave stale."""


def engines_among(things: Iterable[Any] | None = None) -> list[Engine]:
    """Return the engines among these objects, or among all that is alive."""
    return [engine for kind in adapters_of(Engine) for engine in kind.among(things)]


def take_apart(named: dict[str, Any], *, with_schedule: bool) -> tuple[dict[str, Any], list[Engine]]:
    """Return the objects with each engine's parts in its place, and the engines.

    A script may as well watch the model and the optimizer that it gave to the engine.
    """
    engines = []
    for engine in engines_among():
        names = [name for name, thing in named.items() if thing is engine.wrapper or thing is engine.model]
        if not names:
            engine.refuse_without_engine(named.values())
            continue
        others = {name: thing for name, thing in named.items() if not engine.holds(thing)}
        named = engine.parts(names[0], with_schedule=with_schedule) | others
        engines.append(engine)
    return named, engines


def partition_of(parameter: torch.Tensor) -> torch.Tensor:
    """Return the tensor that holds this rank's values of a parameter, which is most often the parameter."""
    for kind in adapters_of(Engine):
        if (partition := kind.partition_of(parameter)) is not None:
            return partition
    return parameter


def flat_shard(parameter: Any) -> Shard | None:
    """Return this rank's values of a partitioned parameter as a shard, and None for any other value."""
    for kind in adapters_of(Engine):
        if (shard := kind.flat_shard(parameter)) is not None:
            return shard
    return None
