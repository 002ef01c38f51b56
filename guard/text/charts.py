"""Draws line charts as SVG that needs no script, font or style sheet from elsewhere."""

import html
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

WIDTH = 900
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 20, 46, 36
_INK, _GRID, _LINE, _MUTED = "#39424e", "#e4e8ed", "#1f66c1", "#b3bbc5"
_TONES = {"action": "#c62f2f", "warning": "#b97400", "note": "#6b7683"}
_LABEL_ROWS = 2
_LONGEST_LABEL = 40
_CHARACTER_WIDTH = 6.5
_LARGEST = 1e300
_NOT_XML = re.compile("[^\t\n -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True)
class Series:
    """A line, in the order of `xs`. It breaks where a value is not finite."""

    xs: Sequence[float]
    ys: Sequence[float]
    muted: bool = False
    """Drawn in grey and behind the others, as for an abandoned branch."""


@dataclass(frozen=True)
class Marker:
    """A vertical line at one step, such as an incident's."""

    x: float
    label: str = ""
    """Left out where it would cover another. Earlier markers come first."""
    detail: str = ""
    """Shown on hover."""
    tone: Literal["action", "warning", "note"] = "action"
    since: float | None = None
    """The span from here to `x` is shaded."""


@dataclass(frozen=True)
class Chart:
    """One panel: its lines and its markers."""

    title: str
    series: Sequence[Series]
    markers: Sequence[Marker] = ()
    log_scale: bool | None = False
    """None: only when the values span orders of magnitude. Values below zero always rule it out."""
    height: int = 300
    x_label: str = "step"


def render_svg(*charts: Chart) -> str:
    """One `<svg>` element, for a file or a page, with the charts stacked over the same x range."""
    thinned = [[(series, _thin(series)) for series in chart.series] for chart in charts]
    xs = [x for lines in thinned for _, points in lines for x, _ in points]
    xs += [marker.x for chart in charts for marker in chart.markers]
    across = _Axis.spanning(xs, _LEFT, WIDTH - _RIGHT, log=False)
    parts, top = [], 0
    for chart, lines in zip(charts, thinned, strict=True):
        parts += [f'<g transform="translate(0 {top})">', *_panel(chart, lines, across), "</g>"]
        top += chart.height
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top}" width="{WIDTH}" role="img" '
        f'aria-label="{_escape(", ".join(chart.title for chart in charts))}" font-family="sans-serif" '
        f'font-size="11" fill="{_INK}"><rect width="{WIDTH}" height="{top}" fill="#fff"/>'
        + "\n".join(parts)
        + "</svg>"
    )


_Points = list[tuple[float, float]]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float
    log: bool

    @classmethod
    def spanning(cls, values: Sequence[float], start: float, end: float, log: bool) -> "_Axis":
        scaled = [math.log10(value) for value in values if value > 0] if log else values
        low, high = max(min(scaled, default=0), -_LARGEST), min(max(scaled, default=1), _LARGEST)
        if high - low <= max(1e-9 * abs(high), 1 / _LARGEST):
            padding = max(abs(high) / 10, 0.5)
            low, high = high - padding, high + padding
        return cls(low, high, start, end, log)

    def place(self, value: float) -> float:
        if self.log:
            value = math.log10(value) if value > 0 else self.low
        share = min(max((value - self.low) / (self.high - self.low), 0), 1)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        if not self.log:
            return _round_numbers(self.low, self.high)
        if self.high - self.low < 1:
            return _round_numbers(10**self.low, 10**self.high)
        if self.high - self.low >= 3:
            return [10.0**power for power in _round_numbers(self.low, self.high) if power == int(power)]
        powers = range(math.floor(self.low), math.floor(self.high) + 1)
        ticks = [digit * 10.0**power for power in powers for digit in (1, 2, 5)]
        return [tick for tick in ticks if tick > 0 and self.low <= math.log10(tick) <= self.high]


def _round_numbers(low: float, high: float) -> list[float]:
    rough = (high - low) / 7
    if rough <= 0:
        return [low]
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next((unit * digit for digit in (1, 2, 5) if unit * digit >= rough), unit * 10)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _thin(series: Series) -> _Points:
    """About two points per pixel: the lowest and the highest of each bucket, so that no spike is lost."""
    xs, ys = series.xs, series.ys
    size = max(1, math.ceil(len(ys) / WIDTH))
    kept = {0, len(ys) - 1} if len(ys) else set()
    for start in range(0, len(ys), size):
        finite = [index for index in range(start, min(start + size, len(ys))) if math.isfinite(ys[index])]
        kept |= {min(finite, key=ys.__getitem__), max(finite, key=ys.__getitem__)} if finite else {start}
    return [(xs[index], ys[index]) for index in sorted(kept)]


def _panel(chart: Chart, lines: list[tuple[Series, _Points]], across: _Axis) -> Iterator[str]:
    values = [y for _, points in lines for _, y in points if math.isfinite(y)]
    bottom = chart.height - _BOTTOM
    up = _Axis.spanning(values, bottom, _TOP + 4, _uses_log(chart.log_scale, values))
    title = _escape(chart.title) + (" (log scale)" if up.log else "")
    yield f'<text x="{_LEFT}" y="16" font-size="13" font-weight="bold">{title}</text>'
    yield from _frame(across, up, chart.x_label, has_values=bool(values))
    for series, points in sorted(lines, key=lambda line: not line[0].muted):
        yield (
            f'<path d="{_path(points, across, up)}" fill="none" stroke="{_MUTED if series.muted else _LINE}" '
            'stroke-width="1.2" stroke-linejoin="round" stroke-linecap="round"/>'
        )
    yield from _markers(chart.markers, across, bottom)


def _uses_log(asked: bool | None, values: Sequence[float]) -> bool:
    positive = [value for value in values if value > 0]
    if not positive or min(values) < 0:
        return False
    return max(positive) > 30 * min(positive) if asked is None else asked


def _frame(across: _Axis, up: _Axis, x_label: str, has_values: bool) -> Iterator[str]:
    for tick in up.ticks() if has_values else ():
        y = up.place(tick)
        yield f'<path d="M{across.start} {y}H{across.end}" stroke="{_GRID}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{tick:.4g}</text>'
    for tick in across.ticks():
        label = f"{tick:,.10g}"
        yield f'<text x="{across.place(tick)}" y="{up.start + 15}" text-anchor="middle">{label}</text>'
    yield f'<path d="M{across.start} {up.start}H{across.end}" stroke="{_MUTED}"/>'
    yield f'<text x="{across.end}" y="{up.start + 30}" text-anchor="end">{_escape(x_label)}</text>'
    if not has_values:
        middle = (up.start + up.end) / 2
        yield f'<text x="{WIDTH / 2}" y="{middle}" text-anchor="middle">no finite values</text>'


def _path(points: _Points, across: _Axis, up: _Axis) -> str:
    commands, drawing = [], False
    for x, y in points:
        if math.isfinite(y):
            place = f"{across.place(x)} {up.place(y)}"
            commands.append(f"L{place}" if drawing else f"M{place}h0")  # h0 makes a lone point a dot
        drawing = math.isfinite(y)
    return "".join(commands)


def _markers(markers: Sequence[Marker], across: _Axis, bottom: float) -> Iterator[str]:
    rows: list[list[tuple[float, float]]] = [[] for _ in range(_LABEL_ROWS)]
    for marker in markers:
        x, colour = across.place(marker.x), _TONES[marker.tone]
        yield f'<g fill="{colour}"><title>{_escape(marker.detail or marker.label)}</title>'
        if marker.since is not None and (left := across.place(marker.since)) < x:
            yield f'<path d="M{left} {_TOP}H{x}V{bottom}H{left}z" opacity=".12"/>'
        yield f'<path d="M{x} {_TOP}V{bottom}" stroke="{colour}" stroke-dasharray="4 3"/>'
        yield f'<circle cx="{x}" cy="{_TOP}" r="3"/>{_label(marker.label, x, rows)}</g>'


def _label(text: str, x: float, rows: list[list[tuple[float, float]]]) -> str:
    """The label in the first row with room for it, which it then takes."""
    if len(text) > _LONGEST_LABEL:
        text = text[: _LONGEST_LABEL - 1] + "…"
    half = len(text) * _CHARACTER_WIDTH / 2
    x = min(max(x, half), WIDTH - half)
    for number, taken in enumerate(rows if text else ()):
        if all(x + half < left or right < x - half for left, right in taken):
            taken.append((x - half, x + half))
            return (
                f'<text x="{x:.1f}" y="{_TOP - 6 - 12 * number}" text-anchor="middle">{_escape(text)}</text>'
            )
    return ""


def _escape(text: str) -> str:
    return html.escape(_NOT_XML.sub("\ufffd", text))
