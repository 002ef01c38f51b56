"""Draws a run's loss and gradient norm, with its incidents marked."""

import math
from collections.abc import Sequence
from dataclasses import replace

from guard.report import wording
from guard.report.branches import Branch
from guard.report.entries import gravity_of
from guard.report.summary import ExplainedIncident, Report
from guard.text.charts import Chart, Marker, Series, render_svg

_PLACES_FOR_MINOR_MARKERS = 60
_MOST_GRAVE_MARKERS = 200
_LONGEST_DETAIL = 300
_LARGEST_STEP = 2**63
"""Only a damaged record has a larger one, which no axis could hold."""


def draw_curves(report: Report) -> str | None:
    """Return an `<svg>` element with all its text escaped, or None if no step is known."""
    if not report.branches:
        return None
    markers = _markers(report)
    losses = _lines(report.branches, [branch.loss for branch in report.branches])
    charts = [Chart("Loss", losses, markers, log_scale=None, height=240)]
    if any(norm is not None for branch in report.branches for norm in branch.grad_norm):
        norms = _lines(report.branches, [_with_gaps(branch.grad_norm) for branch in report.branches])
        unlabelled = [replace(marker, label="") for marker in markers]
        charts.append(Chart("Gradient norm", norms, unlabelled, log_scale=None, height=180))
    return render_svg(*charts)


def _with_gaps(values: Sequence[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def _lines(branches: Sequence[Branch], columns: Sequence[Sequence[float]]) -> list[Series]:
    """The kept branch sets the scale, or one explosion would press it flat."""
    kept = [] if branches[0].abandoned else list(filter(math.isfinite, columns[0]))
    ceiling = max(kept) + max(max(kept) - min(kept), abs(max(kept)) / 2) if any(kept) else math.inf
    lines = [
        Series(branch.step, _cut_off(values, ceiling), muted=branch.abandoned)
        for branch, values in zip(branches, columns, strict=True)
    ]
    abandoned_starts = [branch.step[0] for branch in branches if branch.abandoned]
    return [line if line.muted else _broken_at(line, abandoned_starts) for line in lines]


def _broken_at(line: Series, steps: Sequence[int]) -> Series:
    """Leave a gap at those of the steps that were not trained again, as in a script with no edits."""
    points = dict.fromkeys(steps, math.nan) | dict(zip(line.xs, line.ys, strict=True))
    xs = sorted(points)
    return Series(xs, [points[x] for x in xs])


def _cut_off(values: Sequence[float], ceiling: float) -> list[float]:
    """The line rises to the ceiling and has a gap for as long as it is above."""
    return [
        min(value, ceiling) if any(near <= ceiling for near in values[max(0, at - 1) : at + 2]) else math.nan
        for at, value in enumerate(values)
    ]


def _markers(report: Report) -> list[Marker]:
    """The gravest come first, and so get the room for labels. Of minor ones that would overlap, one stays."""
    incidents = [each for each in report.incidents if abs(each.step) < _LARGEST_STEP]
    grave = [each for each in reversed(incidents) if gravity_of(each) in ("halt", "remedy")]
    first = min(branch.step[0] for branch in report.branches)
    last = max(*(branch.step[-1] for branch in report.branches), *(each.step for each in incidents), 0)
    gap = max(1.0, (last - first) / _PLACES_FOR_MINOR_MARKERS)
    minor = {each.step // gap: each for each in incidents if gravity_of(each) in ("routine", "warning")}
    for incident in grave:
        minor.pop(incident.step // gap, None)
    return [_marker(incident) for incident in (*grave[:_MOST_GRAVE_MARKERS], *minor.values())]


def _marker(incident: ExplainedIncident) -> Marker:
    gravity = gravity_of(incident)
    return Marker(
        incident.step,
        label=", ".join(wording.action_names(incident)),
        detail=str(incident)[:_LONGEST_DETAIL],
        tone="note" if gravity == "routine" else "action" if gravity == "halt" else "warning",
        since=incident.rollback_to and min(max(incident.rollback_to, 0), incident.step),
    )
