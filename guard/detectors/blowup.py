"""Finds losses that leave the run's range altogether, even before there is a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

from guard.detectors.history import BLOCK, OPENING, SMALL_LOSS, History
from guard.detectors.horizons import SAME_EPISODE_POINTS, UNSTABLE_POINTS
from guard.detectors.robust import median, noise, quantile
from guard.detectors.signals import Alarm
from guard.detectors.state import Stateful
from guard.records import Kind

EXPLOSION = 100.0
EXPLOSION_POINTS = 3
EARLY_RISE = 10.0
EARLY_POINTS = (25, 40, 55, 100)
"""When the start of a run is reviewed."""
WORSE_THAN_UNTRAINED, WILDLY_WORSE = 1.5, 2.5
"""Times the first losses: for a steady loss, and for one so noisy that a single batch proves nothing."""
_WINDOW = 20
_LONGEST_CLIMB = 60


@dataclass
class Explosion(Stateful):
    """A few losses in a row that are orders of magnitude above the first one."""

    _streak: int = 0
    _quiet_from: int = 0

    def observe(self, history: History) -> Alarm | None:
        loss = history.losses[-1]
        if loss <= EXPLOSION * history.first_size:
            self._streak = 0
            return None
        self._streak += 1
        if history.count < self._quiet_from:
            self._quiet_from = history.count + SAME_EPISODE_POINTS
            return None
        if not EXPLOSION_POINTS <= self._streak <= _WINDOW:
            return None
        usual = median(history.losses[: -self._streak] or [history.first])
        if loss <= EXPLOSION * max(abs(usual), history.surrogate):
            return None
        self._quiet_from = history.count + SAME_EPISODE_POINTS
        since = climbing_since(history)
        onset = history.step_ago(self._streak + 1) if since is None else since
        before = history.first if history.baseline is None else history.baseline
        message = f"the loss exploded from {before:.3g} to {loss:.3g}"
        return Alarm(Kind.DIVERGENCE, history.steps[-1], onset, loss - before, message)


def review_start(history: History, has_changed: bool) -> Alarm | None:
    """Catch a run that blew up at once, so that all its baseline ever saw was the wreck.

    `has_changed` says that there has been a warm restart or a pruning stage since the first loss.
    """
    if history.count not in EARLY_POINTS or history.surrogate:
        return None
    recent, size = history.losses[-_WINDOW:], history.first_size
    level = median(recent)
    # The history begins anew after a resume, or after the script has put other weights in place.
    when = f"soon after step {history.steps[0]}"
    if history.steps[0] < OPENING:
        when = f"in the first {history.steps[-1] + 1} steps"
    # One low first loss can be luck. Three that lie far below a whole window cannot.
    is_far_above_first = level > EARLY_RISE * size and min(recent) > 2 * size
    is_above_first_three = history.count > 2 * _WINDOW and min(recent) > 2 * max(size, *history.losses[:3])
    if is_far_above_first or is_above_first_three or (not has_changed and _is_worse_than_untrained(history)):
        message = f"the loss rose from {history.first:.3g} to {level:.3g} {when} and has stayed up"
    elif _is_stunned(history, level):
        message = (
            f"the loss blew up from {history.first:.3g} to {max(history.losses):.3g} {when}, "
            f"and has been flat at {level:.3g} since"
        )
    else:
        return None
    return Alarm(Kind.DIVERGENCE, history.steps[-1], history.steps[0], level - history.first, message)


def _is_worse_than_untrained(history: History) -> bool:
    """The loss has settled above where it began, by more than a few lucky batches can explain."""
    first, losses = history.first, history.losses
    if history.count <= UNSTABLE_POINTS or first < SMALL_LOSS:
        return False
    level, low = history.level(_WINDOW), quantile(losses[-2 * _WINDOW :], 0.1)
    if low <= first or _is_falling(losses):
        return False
    # Bursts only go upwards, so it is the lowest later loss that shows how lucky a batch can be.
    start, luckiest = min(first, sorted(losses[:BLOCK])[1]), min(losses[OPENING:])
    if 0 < start < luckiest and level > WORSE_THAN_UNTRAINED * start and luckiest / start > level / luckiest:
        return True
    first_three = max(losses[:3])
    return low > first_three and level > WILDLY_WORSE * first_three


def _is_stunned(history: History, level: float) -> bool:
    """After a blow-up that kills its units, a model is no better than untrained, and gets no gradient."""
    losses = history.losses
    if history.count < 2 * _WINDOW + BLOCK or level < 0.9 * history.first or history.first < SMALL_LOSS:
        return False
    sigma = noise(losses[-_WINDOW:])
    peak = max(range(len(losses) - _WINDOW), key=losses.__getitem__)
    if losses[peak] < max(EARLY_RISE * history.first, level + 20 * sigma):
        return False
    is_lone_batch = max(losses[peak - 1], losses[peak + 1]) < level + 4 * sigma
    has_gradient = not median(history.norms[-_WINDOW:]) < 2 * history.norms[0]
    return not (is_lone_batch or _is_falling(losses) or has_gradient)


def _is_falling(losses: Sequence[float]) -> bool:
    earlier, level = median(losses[-2 * _WINDOW : -_WINDOW]), median(losses[-_WINDOW:])
    return earlier - level > max(noise(losses[-_WINDOW:]), 0.02 * level)


def climbing_since(history: History) -> int | None:
    """The last sound step before the loss or the gradient norm left its range, if either just has."""
    with_norms = [(step, norm) for step, norm in zip(history.steps, history.norms, strict=True) if norm]
    onsets = []
    if (start := _climb_start(history.losses, history.opening / 10)) is not None:
        onsets.append(history.steps[start])
    # Gradients alone prove little while the loss is near zero, where any hard batch multiplies them.
    norms = [norm for _, norm in with_norms]
    if norms and (start := _climb_start(norms, max(norms[0], 1.0))) is not None:
        onsets.append(with_norms[start][0])
    return min(onsets, default=None)


def _climb_start(values: Sequence[float], least_size: float) -> int | None:
    """The index before the climb that the values end in: they stand far above all that came before it."""
    for split in range(max(len(values) - _LONGEST_CLIMB, 1), len(values)):
        before, after = values[max(split - _WINDOW, 0) : split], values[split:]
        top = max(before)
        size = max(abs(top), top - min(before), least_size)
        proof = 3 if len(before) >= _WINDOW else 10
        if len(after) == 1 or len(after) > len(before) + BLOCK:  # one bad batch, or the ordinary growth
            proof *= 10
        if min(after[-2:]) > top + proof * size or (len(after) > 1 and after[-1] > top + 30 * proof * size):
            start = next(index for index in range(split, len(values)) if values[index] > top + size)
            usual = median(before)
            while start > max(split - _WINDOW, 0) and values[start] > usual:
                start -= 1
            return max(start - 1, 0)
    return None
