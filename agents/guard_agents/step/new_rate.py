"""Notices when the script starts anew with another learning rate, of which an earlier cut says little."""

_ABRUPT = 1.5
"""A decay changes the rate by less than this factor in one step."""


class NewRate:
    """Follows the script's rate from a new start to the end of its warm-up. Every rank has the same.

    A step's rate is read when the step begins. In a script with no edits that is right after the update
    before, so a change shows one step late.
    """

    def __init__(self) -> None:
        self._last_rate: float | None = None
        self._had_new_weights = False
        self._has_just_resumed = False
        self._is_awaited = False
        self._settled_rate: float | None = None

    def expect(self) -> None:
        """Take note that the script has resumed with another rate than it had saved."""
        self._last_rate = None
        self._has_just_resumed = True
        self._is_awaited = True

    def observe(self, rate: float | None, *, has_new_weights: bool) -> None:
        """Take in the rate of a step. `has_new_weights` says that the script has just put them in place."""
        last = self._last_rate
        self._last_rate = None if self._has_just_resumed else rate  # the first may be read twice
        self._has_just_resumed = False
        is_at_a_start = has_new_weights or self._had_new_weights
        self._had_new_weights = has_new_weights
        if rate is None or last is None:
            return
        if is_at_a_start and max(rate, last) > _ABRUPT * min(rate, last):
            self._is_awaited = True
        elif self._is_awaited and 0 < rate <= last:  # a warm-up may yet lead to the old rate
            self._is_awaited = False
            self._settled_rate = last

    def take(self) -> float | None:
        """Return the rate of a new start, once, as soon as it is seen to rise no further."""
        rate = self._settled_rate
        self._settled_rate = None
        return rate
