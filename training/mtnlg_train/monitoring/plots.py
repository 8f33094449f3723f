"""Lays out the report's line plots, which its template draws as SVG. Their size does not grow with the run.

The report is rewritten at each save while all ranks wait. matplotlib would add half a second to that.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from mtnlg_train.monitoring.history import Column

_MAX_POINTS, _MAX_DOTS = 500, 40
_LOG_SCALE_RATIO = 10  # The largest value over the smallest.


class Mark(NamedTuple):
    run: int
    kind: Literal["skip", "rollback"]
    step: int
    text: str


class Curve(NamedTuple):
    run: int
    line: str  # SVG `points`, as is `band`.
    band: str
    dots: list[tuple[float, float, str]]  # x, y and a tooltip.


class Plot:
    """One metric against the step, with one column for each run. An `auto` scale may be logarithmic."""

    WIDTH, HEIGHT = 560, 280
    LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 22, 12, HEIGHT - 36

    def __init__(
        self,
        title: str,
        columns: Sequence[Column],
        last_step: int,
        scale: Literal["linear", "from zero", "auto"] = "linear",
        marks: Sequence[Mark] = (),
        percent: bool = False,
    ) -> None:
        self.title, self.columns, self.percent, self._marks = title, columns, percent, marks
        self.most_points = max(len(column.values) for column in columns)
        self.has_band = self.most_points > _MAX_POINTS
        values = np.concatenate([column.values for column in columns]) if self.most_points else np.zeros(1)
        low, high = float(values.min()), float(values.max())
        self.logarithmic = scale == "auto" and low > 1e-30 and high > low * _LOG_SCALE_RATIO
        if scale == "from zero":
            low = min(low, 0)
        self._ticks = _logarithmic_ticks(low, high) if self.logarithmic else _round_ticks(low, high)
        self._end = max(last_step, 1, *(mark.step for mark in marks))
        self.curves = [self._curve(run, column) for run, column in enumerate(columns) if column.values]

    def x_ticks(self) -> list[tuple[float, str]]:
        return [(self._x(t), _short(t)) for t in _round_ticks(0, self._end) if t <= self._end and t == int(t)]

    def y_ticks(self) -> list[tuple[float, str]]:
        return [(self._y(tick), f"{tick * 100:g}%" if self.percent else _short(tick)) for tick in self._ticks]

    def placed_marks(self) -> list[tuple[int, Mark]]:
        """At most one of a run's marks of each kind in a pixel."""
        pixels = (self.RIGHT - self.LEFT) / self._end  # Not `_x`: numpy is slow on thousands of scalars.
        placed = {(mark.run, mark.kind, round(self.LEFT + mark.step * pixels)): mark for mark in self._marks}
        return [(x, mark) for (_, _, x), mark in placed.items()]

    def _curve(self, run: int, column: Column) -> Curve:
        """Steps are binned. The line is each bin's mean and the band its range, so that a one-step spike shows."""
        steps, values = np.array(column.steps), np.array(column.values)
        starts = np.linspace(0, len(steps), min(len(steps), _MAX_POINTS), endpoint=False).astype(int)
        middles, means = (np.add.reduceat(x, starts) / np.diff(starts, append=len(steps)) for x in (steps, values))
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        band = self._points(np.r_[middles, middles[::-1]], np.r_[high, low[::-1]]) if len(steps) > len(starts) else ""
        dots = [
            (self._x(step), self._y(value), f"step {step:,.0f}: {value:{'.2%' if self.percent else '.5g'}}")
            for step, value in (zip(steps, values, strict=True) if len(steps) <= _MAX_DOTS else ())
        ]
        return Curve(run, self._points(middles, means), band, dots)

    def _points(self, steps: Any, values: Any) -> str:
        return " ".join(map("{},{}".format, self._x(steps).tolist(), self._y(values).tolist()))

    def _x(self, steps: Any) -> Any:
        return np.round(self.LEFT + steps / self._end * (self.RIGHT - self.LEFT), 1)

    def _y(self, values: Any) -> Any:
        at, low, high = (np.log10(x) if self.logarithmic else x for x in (values, self._ticks[0], self._ticks[-1]))
        return np.round(self.BOTTOM - (at - low) / (high - low) * (self.BOTTOM - self.TOP), 1)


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
