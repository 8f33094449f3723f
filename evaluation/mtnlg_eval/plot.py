"""Each task's main metric across checkpoints."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mtnlg.utils.files import atomic_write
from mtnlg_eval.results import Results, is_fraction

_PANELS_ACROSS = 3


def plot(columns: Mapping[str, Results], path: Path) -> None:
    with matplotlib.rc_context({"text.parse_math": False}), atomic_write(path) as file:  # A $ in a name stays a $.
        draw(columns).savefig(file, format=path.suffix[1:].lower(), dpi=120)


def draw(columns: Mapping[str, Results]) -> Figure:
    """Against the training step where each evaluation has its own, and else side by side."""
    steps = [found.model.step for found in columns.values()]
    by_step = None not in steps and len(set(steps)) == len(steps)
    panels = defaultdict(list)
    for index, found in enumerate(columns.values()):
        for task, info in found.tasks.items():
            metric, scores = info.metrics[0], found.results[task]
            scale = 100 if is_fraction(metric) else 1
            value = math.nan if (score := scores.get(metric)) is None else scale * score
            error = scale * (scores.get(f"{metric}_stderr") or 0)
            panels[task, info.shots, metric].append((found.model.step if by_step else index, value, error))
    across = min(len(panels), _PANELS_ACROSS)
    down = -(-len(panels) // across)
    figure = Figure(figsize=(4 * across, 3 * down), layout="constrained")
    for number, ((task, shots, metric), points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, number)
        indices, values, errors = zip(*sorted(points), strict=True)
        axes.errorbar(indices, values, errors, fmt="o-" if by_step else "o", capsize=3)
        axes.set(title=f"{task}, {shots}-shot", ylabel=metric + " %" * is_fraction(metric))
        axes.grid(alpha=0.3)
        if by_step:
            axes.set_xlabel("step")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        else:
            axes.set_xticks(range(len(columns)), list(columns), rotation=30, ha="right")
    return figure
