"""The recent finite losses of a run, and the levels that new ones are measured against."""

from dataclasses import dataclass, field
from itertools import pairwise

from guard.detectors.horizons import HISTORY_POINTS
from guard.detectors.robust import median
from guard.detectors.state import Stateful

BLOCK = 5
"""The loss is judged once per this many points."""
OPENING = 10
SMALL_LOSS = 0.1
"""A first loss below this may be one easy batch, and says little about the loss's scale."""
TINY_LOSS = 0.01
_SHORTEST_BASELINE, _LONGEST_BASELINE = 2, 20  # blocks


@dataclass
class History(Stateful):
    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    """Gradient norms, with 0 where there is none."""
    blocks: list[float] = field(default_factory=list)
    """The median of each block since the baseline last started."""
    count: int = 0
    first: float = 0.0
    opening: float = 0.0
    """The size of the first losses, which is the only hint of what "near zero" means for this run."""
    straddles_zero: bool = False
    baseline: float | None = None
    """The lowest level that the loss has held."""
    _blocks_seen: int = 0

    def add(self, step: int, loss: float, norm: float) -> None:
        self.steps.append(step)
        self.losses.append(loss)
        self.norms.append(norm)
        self.count += 1
        if self.count <= OPENING:
            self._size_up()

    def close_block(self) -> None:
        self.blocks.append(median(self.losses[-BLOCK:]))
        self._blocks_seen += 1
        del self.steps[:-HISTORY_POINTS], self.losses[:-HISTORY_POINTS], self.norms[:-HISTORY_POINTS]
        del self.blocks[:-_LONGEST_BASELINE]
        if len(self.blocks) < _SHORTEST_BASELINE:
            return
        held = median(self.blocks[-self.baseline_points // BLOCK :])
        if self.baseline is None or held < self.baseline:
            self.baseline = held

    def restart_baseline(self) -> None:
        self.blocks, self.baseline, self._blocks_seen = [], None, 0

    def level(self, points: int) -> float:
        return median(self.losses[-points:])

    def step_ago(self, points: int) -> int:
        """The step of the first of the last `points` points, or of the oldest one kept."""
        return self.steps[-min(points, len(self.steps))]

    @property
    def baseline_points(self) -> int:
        """It grows with the run: short enough for the first descent, then too long for easy data."""
        return BLOCK * min(max(_SHORTEST_BASELINE, self._blocks_seen // 4), _LONGEST_BASELINE)

    @property
    def has_progressed(self) -> bool:
        """False for a run that is still on its first plateau, or that began with trained weights."""
        return self.baseline is not None and self.baseline <= self.first - abs(self.first) / 5

    @property
    def first_size(self) -> float:
        return max(abs(self.first), SMALL_LOSS)

    @property
    def surrogate(self) -> bool:
        """The loss began around zero, as a policy gradient's does, so it does not measure progress."""
        if self.straddles_zero:
            return True
        has_fallen = self.baseline is not None and 0 < self.baseline < self.first / 4
        return self.opening < TINY_LOSS and not has_fallen

    def _size_up(self) -> None:
        self.first = next((loss for loss in self.losses if loss), 0.0)
        signs = [loss > 0 for loss in self.losses if loss]
        crossings = sum(a != b for a, b in pairwise(signs))
        self.straddles_zero = crossings > 1 or (not self.losses[0] and len(signs) <= len(self.losses) / 2)
        largest = max(map(abs, self.losses))
        # The cap keeps a blow-up in the very first steps from passing for the run's scale.
        self.opening = largest if self.straddles_zero else min(largest, 3 * self.first_size)
