"""Observes one pass over the data, so that a later pass can be made the same, and shown to be."""

from collections.abc import Callable, Iterator
from typing import Any

from guard_agents.data.digest import digest
from guard_agents.tensors.rng import CPU, RngState, preserved_rng

_KEPT_DIGESTS = 512
"""A loader's workers are at most this far ahead of the step."""
_MOST_DRAWS = 128
"""A generator's state takes up to 5 kB in each restore point."""
_NO_BATCH = -1
"""As the first digest, it is equal to that of no batch."""

Generators = dict[str, Any]
"""Some of the global generators, as `RngState.to_plain` names and gives them."""


class Delivery:
    """A digest of the items that a pass has given, and the random numbers that it drew for them.

    An iterator that draws from a global generator item by item shares it with the model's dropout. To give
    the same items again with no step in between, it needs that generator as it was before each.
    """

    def __init__(self, earlier: dict[str, Any] | None = None, *, may_draw: bool = False) -> None:
        """`earlier` is the `state` of the pass that this one is to repeat."""
        self._earlier = earlier
        self._may_draw = may_draw
        self._count = 0
        self._first: int | None = None
        self._digests = {0: 0}
        """Of all the items so far, by their number."""
        self._draws: dict[int, Generators] = {}
        self._latest_draw: dict[int, Generators] = {}
        """It is always kept, since a loader that reads ahead has yet to hand that item out."""
        self._as_left: Generators = {}
        self.begins_at: int = earlier["begins_at"] if earlier else 0
        """The offset in the epoch of this pass's first item."""
        self.after_first: Callable[[], None] | None = None

    def follow(self, items: Iterator[Any]) -> Iterator[Any]:
        return _Followed(items, self._next)

    def state(self, offset: int) -> dict[str, Any]:
        """Return what it takes to repeat the pass up to this offset."""
        count = offset - self.begins_at
        return {
            "begins_at": self.begins_at,
            "count": count,
            "reached": self._count,
            "first": self._first,
            "digest": self._digests.get(count),
            "draws": self._draws,  # not a copy: it only grows, and `reached` says how much of it counts
            "latest_draw": self._latest_draw,
        }

    @property
    def began_otherwise(self) -> bool:
        """Whether the first item is not that of the earlier pass. Ask after an attempt to read it."""
        return self._earlier is not None and self._earlier["first"] not in (None, self._first)

    @property
    def differs(self) -> bool:
        """Whether the items are not those of the earlier pass. Ask when they have been read."""
        if self._earlier is None or self._earlier["digest"] is None:
            return False
        return self._digests.get(self._earlier["count"]) not in (None, self._earlier["digest"])

    def begin_anew(self, offset: int) -> None:
        """Make this a pass in its own right, whose first item is that offset's."""
        self._earlier = None
        self.begins_at = offset

    def disown(self) -> None:
        """Note that items come from elsewhere too, so that no later pass is taken for a repeat."""
        self._first = _NO_BATCH

    def _next(self, items: Iterator[Any]) -> Any:
        place = self._count
        if not self._may_draw:
            item = next(items)
        elif self._earlier is not None and place < self._earlier["reached"]:
            item = self._draw_as_before(items, self._earlier)
        else:
            item = self._draw(items)
        self._count += 1
        self._digests[place + 1] = digest(item, self._digests[place], reads_devices=place == 0)
        self._digests.pop(place - _KEPT_DIGESTS, None)
        if place == 0:
            self._first = self._digests[1]
            if self.after_first is not None:
                self.after_first()
        return item

    def _draw_as_before(self, items: Iterator[Any], earlier: dict[str, Any]) -> Any:
        if not earlier["draws"]:
            return next(items)
        recorded = earlier["draws"].get(self._count) or earlier["latest_draw"].get(self._count, {})
        with preserved_rng(CPU):
            RngState.from_plain(_generators() | self._as_left | recorded).restore(CPU)
            return self._draw(items)

    def _draw(self, items: Iterator[Any]) -> Any:
        before = _generators()
        item = next(items)
        drawn = {name: state for name, state in _generators().items() if state != before[name]}
        # Where nothing else drew since the last item, the generator follows from that.
        disturbed = {name: before[name] for name in drawn if before[name] != self._as_left.get(name)}
        self._as_left |= drawn
        if disturbed:
            self._latest_draw = {self._count: disturbed}
            if len(self._draws) < _MOST_DRAWS:
                self._draws[self._count] = disturbed
        return item


class _Followed:
    """Unlike a generator, it can go on after its source has raised."""

    def __init__(self, items: Iterator[Any], take_next: Callable[[Iterator[Any]], Any]) -> None:
        self._items = items
        self._take_next = take_next

    def __iter__(self) -> "_Followed":
        return self

    def __next__(self) -> Any:
        return self._take_next(self._items)


def _generators() -> Generators:
    return RngState.capture(CPU).to_plain()
