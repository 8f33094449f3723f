"""Line plots as inline SVG, whose size does not grow with the number of steps."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mtnlg_train.monitoring.history import Column

_WIDTH, _HEIGHT = 560, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, _WIDTH - 22, 12, _HEIGHT - 36
_MOST_POINTS, _MOST_DOTS = 500, 40
_LOGARITHMIC_FROM = 10  # The largest value over the smallest.
COLOURS = 8


@dataclass(frozen=True)
class Line:
    run: int
    column: Column


@dataclass(frozen=True)
class Mark:
    run: int
    kind: Literal["skip", "rollback"]
    step: int
    text: str


def plot(
    title: str,
    lines: Sequence[Line],
    last_step: int,
    marks: Sequence[Mark] = (),
    scale: Literal["linear", "from zero", "wide"] = "linear",
    percent: bool = False,
) -> str:
    """Nothing if no line has a point. A `wide` scale turns logarithmic where the values call for it."""
    if not (lines := [line for line in lines if line.column.values]):
        return ""
    values = np.concatenate([line.column.values for line in lines])
    low, high = float(values.min()), float(values.max())
    logarithmic = scale == "wide" and low > 1e-30 and high > low * _LOGARITHMIC_FROM
    if scale == "from zero":
        low = min(low, 0)
    ticks = _logarithmic_ticks(low, high) if logarithmic else _round_ticks(low, high)
    warp: Callable[..., NDArray[np.float64]] = np.log10 if logarithmic else np.asarray
    end = max(last_step, 1, *(mark.step for mark in marks))

    def x(steps: NDArray[np.float64] | float) -> NDArray[np.float64]:
        return _LEFT + np.asarray(steps) / end * (_RIGHT - _LEFT)

    def y(values: NDArray[np.float64] | float) -> NDArray[np.float64]:
        return _BOTTOM - (warp(values) - warp(ticks[0])) / (warp(ticks[-1]) - warp(ticks[0])) * (_BOTTOM - _TOP)

    parts = []
    for tick in ticks:
        label = f"{tick * 100:g}%" if percent else _short(tick)
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 7}" y="{y(tick) + 4:.1f}" text-anchor="end">{label}</text>')
    for tick in _round_ticks(0, end):
        if tick <= end and tick == int(tick):
            parts.append(f'<text x="{x(tick):.1f}" y="{_BOTTOM + 17}" text-anchor="middle">{_short(tick)}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 3}" text-anchor="middle">step</text>')
    for line in lines:
        steps, mean, least, most = _summarised(line.column)
        parts.append(f'<g class="run{line.run % COLOURS}">')
        if len(steps) < len(line.column.steps):
            outline = f"{_points(x(steps), y(most))} {_points(x(steps[::-1]), y(least[::-1]))}"
            parts.append(f'<polygon class="band" points="{outline}"/>')
        parts.append(f'<polyline class="line" points="{_points(x(steps), y(mean))}"/>')
        for step, value in zip(steps, mean, strict=True) if len(steps) <= _MOST_DOTS else ():
            text = f"step {step:,.0f}: {value:.2%}" if percent else f"step {step:,.0f}: {value:.5g}"
            parts.append(f'<circle cx="{x(step):.1f}" cy="{y(value):.1f}" r="2.5"><title>{text}</title></circle>')
        parts.append("</g>")
    for (run, kind, at), mark in {
        (m.run, m.kind, round(_LEFT + m.step / end * (_RIGHT - _LEFT))): m for m in marks
    }.items():
        path = f"M{at} {_TOP}V{_BOTTOM}" if kind == "rollback" else f"M{at} {_BOTTOM - 8}l4 8h-8z"
        parts.append(f'<path class="{kind} run{run % COLOURS}" d="{path}"><title>{escape(mark.text)}</title></path>')
    caption = escape(title) + (" <small>logarithmic</small>" if logarithmic else "")
    return (
        f'<figure><figcaption>{caption}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )


def _summarised(column: Column) -> tuple[NDArray[np.float64], ...]:
    """Runs of steps, each with its mean, least and greatest value, so that a one-step spike stays in sight."""
    steps, values = np.array(column.steps), np.array(column.values)
    starts = np.linspace(0, len(steps), min(len(steps), _MOST_POINTS), endpoint=False).astype(int)
    counts = np.diff(starts, append=len(steps))
    middles, means = (np.add.reduceat(numbers, starts) / counts for numbers in (steps, values))
    return middles, means, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)


def _points(xs: NDArray[np.float64], ys: NDArray[np.float64]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))


def _round_ticks(low: float, high: float) -> list[float]:
    if high - low <= max(abs(high) * 1e-4, 1e-30):
        margin = max(abs(high) / 10, 1e-30) if high else 1
        low, high = low - margin * bool(low), high + margin
    rough = (high - low) / 6
    power = 10.0 ** math.floor(math.log10(rough))
    stride = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [stride * count for count in range(math.floor(low / stride), math.ceil(high / stride) + 1)]


def _logarithmic_ticks(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    if last - first > 3:
        stride = math.ceil((last - first) / 6)
        return [10.0 ** min(power, 300) for power in range(first, last + stride, stride)]
    ticks = [factor * 10.0**power for power in range(first, last + 1) for factor in (1, 2, 5)]
    return ticks[max(0, bisect_right(ticks, low) - 1) : bisect_left(ticks, high) + 1]


def _short(value: float) -> str:
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if scale <= abs(value) < scale * 1000:
            return f"{value / scale:g}{suffix}"
    return f"{value:g}"
