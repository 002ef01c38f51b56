"""What recent steps began with, kept for as far back as a replay may have to go."""

from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")

USUAL_LENGTH = 1100
"""Somewhat more than the most steps between two snapshots."""
_LONGEST = 50_000


class Trail(Generic[T]):
    """It grows past its usual length only where restore points are further apart than that."""

    def __init__(self) -> None:
        self._marks: OrderedDict[tuple[int, int], T] = OrderedDict()

    def __len__(self) -> int:
        return len(self._marks)

    def get(self, step: int, epoch: int = 0) -> T | None:
        return self._marks.get((step, epoch))

    def add(self, step: int, mark: T, restore_point: int, epoch: int = 0) -> None:
        marks = self._marks
        marks[step, epoch] = mark
        marks.move_to_end((step, epoch))
        while len(marks) > _LONGEST or (len(marks) > USUAL_LENGTH and next(iter(marks))[0] < restore_point):
            marks.popitem(last=False)
