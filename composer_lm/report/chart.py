"""A line chart as inline SVG. Its colours come from style.css."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

import numpy as np

from composer_lm.report.table import number

_MOST_POINTS = 400
_MOST_DOTS = 40
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 14, 14, 24
_COLOURS = 8
DASHES = 4  # ways to draw a line, with the solid one


@dataclass(frozen=True)
class Line:
    label: str
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray  # finite
    colour: int = 0
    is_dashed: int = 0  # which of the `DASHES`
    band: tuple[np.ndarray, np.ndarray] | None = None  # its lower and upper edge
    kind: Literal["line", "dots", "curve"] = "line"  # a short line has dots too, and a curve has none


@dataclass(frozen=True)
class Mark:
    """A vertical rule."""

    x: float
    label: str
    colour: int = 0
    kind: str = "resumed"  # for the legend


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float  # the pixels at which `low` and `high` lie
    end: float
    is_log: bool = False
    categories: Sequence[str] = ()  # the names of 0, 1, ...

    def pixels(self, values: np.ndarray) -> np.ndarray:
        scale = np.log10 if self.is_log else np.asarray
        low, high = scale([self.low, self.high])
        return self.start + (self.end - self.start) * ((scale(values) - low) / (high - low))

    def ticks(self) -> list[tuple[float, float]]:
        """Round values, with their pixels."""
        values: list[float]
        if self.categories:
            values = list(range(len(self.categories)))
        elif self.is_log:
            first, last = math.floor(math.log10(self.low)), math.floor(math.log10(self.high))
            factors, powers = (1, 2, 5) if last - first < 3 else (1,), range(first, last + 1, 1 + (last - first) // 6)
            values = [factor * 10.0**power for power in powers for factor in factors]
        else:
            least = (self.high - self.low) / 6
            unit = 10.0 ** math.floor(math.log10(least))
            gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least)
            values = [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        values = [value for value in values if self.low <= value <= self.high]
        return list(zip(values, self.pixels(np.array(values)), strict=True))

    def label(self, value: float) -> str:
        if not self.categories:
            return _tick(value)
        name, room = self.categories[int(value)], max(3, int(self.end - self.start) // len(self.categories) // 6)
        return f"<title>{escape(name)}</title>{escape(name if len(name) <= room else name[: room - 1] + '…')}"


def line_chart(
    title: str,
    lines: Sequence[Line],
    marks: Sequence[Mark] = (),
    *,
    is_wide: bool = False,
    may_be_log: bool = False,
    has_log_x: bool = False,
    categories: Sequence[str] = (),
) -> str:
    """With `may_be_log`, positive values that span more than a factor of 20 get a logarithmic axis.

    With `categories`, each x is an index into those.
    """
    width, height = (1080, 280) if is_wide else (340, 190)
    xs = np.concatenate([np.asarray(line.x, float) for line in lines])
    ys = np.concatenate([np.asarray(part, float) for line in lines for part in (line.y, *(line.band or ()))])
    is_log = bool(may_be_log and ys.min() > 0 and ys.max() / 20 > ys.min())
    left, right = min(0, xs.min()), max(xs.max(), *(mark.x for mark in marks), 0) or 1
    if has_log_x or categories:
        left, right = (xs.min() / 1.1, xs.max() * 1.1) if has_log_x else (-0.5, len(categories) - 0.5)
    across = _Axis(left, right, _LEFT, width - _RIGHT, has_log_x, categories)
    low, high = (ys.min(), ys.max()) if is_log else _padded(ys.min(), ys.max())
    up = _Axis(low, high, height - _BOTTOM, _TOP, is_log)
    parts = []
    for value, y in up.ticks():
        parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{width - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{_tick(value)}</text>')
    for value, x in across.ticks():
        parts.append(f'<text x="{x:.1f}" y="{height - 6}" text-anchor="middle">{across.label(value)}</text>')
    for mark, x in zip(marks, across.pixels(np.array([mark.x for mark in marks])), strict=True):
        parts.append(
            f'<g class="mark {_colour(mark.colour)}"><title>{escape(mark.label)}</title>'
            f'<path d="M{x:.1f} {_TOP}V{height - _BOTTOM}"/><path class="flag" d="M{x:.1f} {_TOP}l-4 -7h8z"/></g>'
        )
    parts += [_drawn(line, across, up) for line in lines]
    named = [line for line in lines if line.label and (len(lines) > 1 or line.band)]
    keys = [swatch(line.colour, line.is_dashed) + escape(line.label) for line in named]
    keys += [f"▾ {', '.join(dict.fromkeys(mark.kind for mark in marks))}"] if marks else []
    legend = "".join(f"<span>{key}</span>" for key in (keys if is_wide else []) + ["log scale"] * is_log)
    return (
        f'<figure class="{"wide" if is_wide else "narrow"}"><figcaption><b>{escape(title)}</b>{legend}</figcaption>'
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )


def swatch(colour: int, is_dashed: int = 0) -> str:
    return f'<i class="swatch {_style(colour, is_dashed)}"></i>'


def _style(colour: int, dash: int) -> str:
    return _colour(colour) + ("", " dashed", " dotted", " dash-dotted")[dash]


def _colour(index: int) -> str:
    return f"c{index % _COLOURS}"


def _padded(low: float, high: float) -> tuple[float, float]:
    is_flat = high - low <= 1e-9 * abs(high)
    margin = 0.05 * ((abs(high) or 1) if is_flat else high - low)
    return low - margin, high + margin


def _drawn(line: Line, across: _Axis, up: _Axis) -> str:
    """A long line becomes the means of its stretches, in a band from their least to their most, so spikes show."""
    x, y, parts = np.asarray(line.x, float), np.asarray(line.y, float), [f"<title>{escape(line.label)}</title>"]
    band = line.band
    if len(x) > _MOST_POINTS and line.kind != "dots":
        starts = np.arange(_MOST_POINTS) * len(x) // _MOST_POINTS
        sizes, (lowest, highest) = np.diff(starts, append=len(x)), band or (y, y)
        band = np.minimum.reduceat(lowest, starts), np.maximum.reduceat(highest, starts)
        x, y = np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes
    columns, rows = across.pixels(x), up.pixels(y)
    if band:
        edge = _points(np.concatenate([columns, columns[::-1]]), up.pixels(np.concatenate([band[0], band[1][::-1]])))
        parts.append(f'<{"polygon" if len(x) > 1 else "polyline"} points="{edge}"/>')
    if line.kind != "dots":
        parts.append(f'<polyline points="{_points(columns, rows)}"/>')
    for n in range(len(x)) if line.kind == "dots" or (line.kind == "line" and len(x) <= _MOST_DOTS) else ():
        place = escape(across.categories[int(x[n])]) if across.categories else f"{x[n]:,.10g}"
        hint = f"{escape(line.label)} at {place}: {number(y[n])}"
        parts.append(f'<circle cx="{columns[n]:.1f}" cy="{rows[n]:.1f}" r="3"><title>{hint}</title></circle>')
    return f'<g class="line {_style(line.colour, line.is_dashed)}">{"".join(parts)}</g>'


def _points(columns: np.ndarray, rows: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(columns.tolist(), rows.tolist(), strict=True))


def _tick(value: float) -> str:
    for scale, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if scale <= abs(value) < 1e12:
            return f"{value / scale:g}{suffix}"
    return f"{value:g}".replace("e+", "e")
