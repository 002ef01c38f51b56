"""Tells where one step of a script ends, from the order in which its optimizers update."""

from collections.abc import Iterable

_MOST_UPDATES_ALONE = 10


class Rounds:
    """A step is one round of the optimizers that are in use: five updates of a critic and one of a generator.

    An optimizer that sits out for long is no longer waited for. When it does update, that ends the round.
    """

    def __init__(self, optimizers: Iterable[int]) -> None:
        self._awaited = set(optimizers)
        self._updates: dict[int, int] = {}
        self.is_complete = False

    def note_update(self, optimizer: int) -> None:
        self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
        has_returned = optimizer not in self._awaited
        if self._updates[optimizer] >= _MOST_UPDATES_ALONE:
            self._awaited = set(self._updates)
        self._awaited.add(optimizer)
        self.is_complete = has_returned or self._awaited <= self._updates.keys()

    @property
    def steps(self) -> int:
        """How many of the script's steps the round holds. That is several if it has waited in vain."""
        counts = list(self._updates.values())
        return counts[0] if counts == [_MOST_UPDATES_ALONE] else 1

    def begin(self) -> None:
        self._updates = {}
        self.is_complete = False
