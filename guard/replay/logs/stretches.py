"""Puts a log's samples in order, and works out what it means when its steps go back."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import attrgetter

from guard.detectors import Sample
from guard.detectors.robust import median, noise
from guard.errors import UsageError

_STEP = attrgetter("step")
_MOST_NOTES = 5
_OVERLAP = 10
_PAIRS_COMPARED = 10


@dataclass(frozen=True)
class Stretch:
    """Samples whose steps rise."""

    samples: list[Sample]
    resumes: bool = False
    """It goes on from a checkpoint of what came before it. Otherwise it is a new run."""


def number_points(epochs: Sequence[float | None]) -> list[int]:
    """Steps for a log that has none. Where its epoch goes back, so do they."""
    lineage: list[float] = []
    steps = []
    for given in epochs:
        latest = lineage[-1] if lineage else -math.inf
        epoch = given if given is not None and math.isfinite(given) else latest
        if epoch < latest:
            del lineage[bisect_left(lineage, epoch) :]
        steps.append(len(lineage))
        lineage.append(epoch)
    return steps


def split_into_stretches(
    samples: list[Sample], epochs: Sequence[float | None], notes: list[str]
) -> list[Stretch]:
    cuts = [index for index, (a, b) in enumerate(pairwise(samples), 1) if b.step < a.step]
    by_epoch = sum(bool(_is_next_epoch(epochs[cut - 1], epochs[cut])) for cut in cuts)
    if 2 * by_epoch <= len(cuts) and _is_out_of_order(samples, cuts):
        notes.append("The rows were sorted by step.")
        samples, cuts = sorted(samples, key=_STEP), []
    stretches: list[Stretch] = []
    events: list[str] = []
    start_of_run = 0
    for start, end in pairwise([0, *cuts, len(samples)]):
        part = _one_per_step(samples[start:end], events)
        if not stretches:
            stretches.append(Stretch(part))
            continue
        current = stretches[-1].samples
        interval = part[1].step - part[0].step if len(part) > 1 else 1
        starts_over = part[0].step <= min(samples[start_of_run].step, interval) + interval
        is_next_epoch = _is_next_epoch(epochs[start - 1], epochs[start])
        if is_next_epoch is None:
            is_next_epoch = starts_over and _carries_on(
                samples[start_of_run : start_of_run + 3], current, part
            )
        if is_next_epoch:
            offset = current[-1].step + (0 if part[0].step > 0 else interval - part[0].step)
            current.extend(sample._replace(step=sample.step + offset) for sample in part)
            events.append("The steps start again in each epoch, and were counted on.")
        else:
            meaning = "a new run" if starts_over else "a resume"
            events.append(
                f"Step {current[-1].step} is followed by {part[0].step}, which was taken for {meaning}."
            )
            stretches.append(Stretch(part, resumes=not starts_over))
            start_of_run = start if starts_over else start_of_run
    notes.extend(list(dict.fromkeys(events))[:_MOST_NOTES])
    return stretches


def _is_out_of_order(samples: list[Sample], cuts: list[int]) -> bool:
    """A restart covers old steps for long. A sorted or shuffled export goes back often, and repeats few."""
    if not cuts:
        return False
    distinct = len(set(map(_STEP, samples)))
    if 4 * len(cuts) > len(samples) and distinct > 10:
        return True
    parts = [samples[start:end] for start, end in pairwise([0, *cuts, len(samples)])]
    return distinct == len(samples) and not any(
        min(len(before), len(after)) > _OVERLAP and before[0].step < after[_OVERLAP].step < before[-1].step
        for before, after in pairwise(parts)
    )


def _one_per_step(samples: list[Sample], events: list[str]) -> list[Sample]:
    """Ranks and micro-batches may each log the same step."""
    if len(set(map(_STEP, samples))) == len(samples):
        return samples
    events.append("Rows with the same step were averaged.")
    groups = [list(group) for _, group in groupby(samples, _STEP)]
    _refuse_two_curves([group for group in groups if len(group) > 1])
    return [group[-1]._replace(loss=sum(s.loss / len(group) for s in group)) for group in groups]


def _refuse_two_curves(groups: list[list[Sample]]) -> None:
    """Ranks differ by chance. Losses that lie far apart step after step are not theirs."""
    pairs = [(group[0], group[-1].loss) for group in groups if math.isfinite(group[0].loss - group[-1].loss)]
    if len(pairs) < _PAIRS_COMPARED:
        return
    gap = median([abs(first.loss - last) for first, last in pairs])
    jitter = max(noise([first.loss for first, _ in pairs]), noise([last for _, last in pairs]))
    if gap > max(5 * jitter, median([abs(first.loss) for first, _ in pairs]) / 2):
        first, last = pairs[-1]
        raise UsageError(
            f"its steps have several losses that lie far apart, such as {first.loss:.4g} and {last:.4g} "
            f"at step {first.step}, and nothing says which is the training loss; keep the rows of one curve"
        )


def _is_next_epoch(before: float | None, after: float | None) -> bool | None:
    return None if before is None or after is None else after > before


def _carries_on(opening: list[Sample], current: list[Sample], part: list[Sample]) -> bool:
    """Whether the loss picks up where it was, and not where the run began."""
    began, ended, resumed = _level(opening), _level(current[-10:]), _level(part[:3])
    if not math.isfinite(ended):
        return not math.isfinite(resumed)
    return abs(resumed - ended) <= abs(resumed - began) or abs(began - ended) < 0.2 * abs(began)


def _level(samples: list[Sample]) -> float:
    return median([sample.loss if math.isfinite(sample.loss) else math.inf for sample in samples])
