"""Draw the results that generate.py saved. Run it with .venv-peers/bin/python, which has matplotlib."""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from genbench.report import format_rate
from genbench.results import Run, Table
from genbench.settings import OURS
from genbench.workloads import ALL_WORKLOADS

OUR_COLOUR, PEER_COLOUR, LIMIT_COLOUR = "#1f6feb", "#aab2bb", "#b3261e"


def draw_cell(axes: Axes, table: Table, workload: str, peaks: dict[str, float]) -> None:
    measured = sorted(((median, row) for row in table.rows if (median := row.median(workload))), key=lambda x: x[0])
    for median, row in measured:
        rates = row.rates[workload]
        spread = [[median - min(rates)], [max(rates) - median]]
        bar = axes.barh(row.name, median, xerr=spread, color=OUR_COLOUR if row.engine == OURS else PEER_COLOUR)
        axes.bar_label(bar, [format_rate(median)], padding=3, fontsize=8)
    limit = table.limit(workload, peaks)
    axes.axvline(limit, color=LIMIT_COLOUR, linestyle="--", linewidth=1)
    axes.set_xlim(0, 1.15 * max([limit, *(median for median, _ in measured)]))
    axes.set_ylim(-0.6 - max(0, 3 - len(measured)), len(measured) - 0.4)  # Keeps a lone bar from filling the cell.
    axes.set_title(f"{Path(table.model).name}, {table.precision}: {workload}", fontsize=9, loc="left")
    axes.tick_params(labelsize=8, left=False)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", metavar="FILE.json")
    parser.add_argument("--out", type=Path, required=True, help="an .svg or .png file")
    args = parser.parse_args()
    runs = [Run.load(path) for path in args.results]
    tables = [(table, run.peaks) for run in runs for table in run.tables if table.workloads]
    if not tables:
        parser.error("these files hold no speeds")
    columns = [name for name in ALL_WORKLOADS if any(name in table.workloads for table, _ in tables)]
    figure = Figure(figsize=(max(8, 4.6 * len(columns)), 0.5 + 1.6 * len(tables)), layout="constrained")
    for (table, peaks), cells in zip(tables, figure.subplots(len(tables), len(columns), squeeze=False), strict=True):
        for workload, axes in zip(columns, cells, strict=True):
            if workload in table.workloads:
                draw_cell(axes, table, workload, peaks)
            else:
                axes.set_axis_off()
    machines = "; ".join(dict.fromkeys(f"{run.cpu}, {run.threads} threads" for run in runs))
    figure.suptitle(f"Tokens/s on {machines}. Dashed: the machine's limit.", fontsize=10)
    figure.savefig(args.out, dpi=130)


if __name__ == "__main__":
    main()
