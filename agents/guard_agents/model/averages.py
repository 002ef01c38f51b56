"""Takes a script's running averages of its weights back in a rollback, and leaves its other copies alone."""

from collections import deque
from collections.abc import Sequence

import torch

from guard_agents.model.copies import Copy, find_copies
from guard_agents.model.watched import Watched
from guard_agents.tensors.shards import local
from guard_agents.tensors.spot_samples import spot_sample

_CHANGES_JUDGED = 16
_LEAST_SHARE_BETWEEN = 0.9
"""Of the changed elements. Rounding may put a few of an average's outside."""
_LONGEST_REST = 32
"""Steps. A script may hold many copies that it never changes, and those are read ever less often."""


class _Observed:
    """A copy, and how the script has changed it lately.

    Each change of an average ends between its last value and the weights. The best weights so far, or a
    target network, are set to the very values of the weights or of an average. Masks follow neither.
    """

    def __init__(self, copy: Copy, *, has_missed_a_rollback: bool) -> None:
        self.copy = copy
        self.changes = 0
        self._has_missed_a_rollback = has_missed_a_rollback
        self._blends: deque[bool] = deque(maxlen=_CHANGES_JUDGED)
        self._steps = 0
        self._read_at = 0
        self.start_again()

    @property
    def is_average(self) -> bool:
        return self.copy.is_optimizer_state or 2 * sum(self._blends) > len(self._blends)

    @property
    def is_settled(self) -> bool:
        """It has shown often enough that it is an average, and need not be read any more."""
        return self.copy.is_optimizer_state or sum(self._blends) == _CHANGES_JUDGED

    def start_again(self) -> None:
        """The guard itself has changed the copy or the weights."""
        self.values, self._weights = self.sample()

    def observe(self, averages: Sequence["_Observed"]) -> None:
        self._steps += 1
        unread_steps = self._steps - self._read_at
        if not self.changes and unread_steps < min(self._steps // 2, _LONGEST_REST):
            return
        self._read_at = self._steps
        old, old_weights = self.values, self._weights
        self.start_again()
        if old.shape != self.values.shape or old.shape != self._weights.shape:
            return
        changed = (self.values != old) & self.values.isfinite()
        if not changed.any():
            return
        self.changes += 1
        if unread_steps > 1:  # the weights of some steps ago would look like a blend
            return
        sources = [each.sample()[0] for each in averages if each.changes > self.changes]
        is_taken_over = any(torch.equal(self.values, each) for each in (old_weights, self._weights, *sources))
        share = max(
            float(((self.values - old) * (weights - self.values) > 0)[changed].float().mean())
            for weights in (old_weights, self._weights)
        )
        self._blends.append(not is_taken_over and share >= _LEAST_SHARE_BETWEEN)
        if self._has_missed_a_rollback and self.is_average:
            self.copy.load(None)
            self.start_again()
        self._has_missed_a_rollback = False

    def sample(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return samples of the copy and of the weights, the latter rounded as the copy would hold them."""
        pairs = self.copy.trained_ends()
        values = spot_sample([mine for mine, _ in pairs])
        weights = spot_sample([original for _, original in pairs])
        if pairs:
            weights = weights.to(pairs[0][0].dtype).float()
        return values.cpu(), weights.cpu()


class Averages:
    """A model's averages as part of the run's state. Copies that are no averages take no room."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._observed: dict[int, _Observed] = {}
        self._found = 0
        self.look(in_containers=True)

    def look(self, *, in_containers: bool = False, after_rollback: bool = False) -> None:
        """Search for new copies. An average that a rollback has missed starts again from the weights."""
        known = {id(tensor) for each in self._observed.values() for tensor in each.copy.tensors()}
        for copy in find_copies(self._watched, in_containers=in_containers):
            tensors = copy.tensors()  # another thread may have dropped it since
            if tensors and id(tensors[0]) not in known:
                self._observed[self._found] = _Observed(copy, has_missed_a_rollback=after_rollback)
                self._found += 1

    def after_update(self) -> None:
        """Call this once in each step, right after its last update."""
        averages = [each for each in self._observed.values() if each.is_average]
        for place, each in list(self._observed.items()):
            if each.copy.is_abandoned:
                del self._observed[place]
            elif each.is_settled:
                each.changes += 1
            else:
                each.observe(averages)

    def start_from_the_weights(self) -> None:
        """The guard has put weights in place that no average has followed."""
        self.load_state_dict({})

    def state_dict(self) -> dict[str, list[torch.Tensor]]:
        return {
            str(place): [local(tensor) for tensor in each.copy.tensors()]
            for place, each in self._observed.items()
            if each.is_average
        }

    def load_state_dict(self, saved: dict[str, list[torch.Tensor]]) -> None:
        """Call this after the model is restored."""
        for place, each in self._observed.items():
            if each.is_average:
                each.copy.load(saved.get(str(place)))
            each.start_again()
