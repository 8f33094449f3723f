"""Results as Markdown."""

from genbench.results import Row, Run, Table
from genbench.workloads import WORKLOADS


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def _speed_cell(table: Table, row: Row, workload: str) -> str:
    if median := row.median(workload):
        rates = row.rates[workload]
        spread = f"±{(max(rates) - min(rates)) / 2 / median:.0%}" if len(rates) > 1 else "(1 round)"
        return f"{format_rate(median)} {spread}"
    if row.failure:
        return "failed"
    if workload in row.probe_seconds:
        at_least = "≥" if workload in row.probes_cut_short else ""
        return f"probe only ({at_least}{table.probe_ratio(row, workload):.1f}x)"
    return "-"


def _quality_cell(table: Table, row: Row) -> str:
    if row.perplexity is None:
        return "failed" if row.quality_failure else "-"
    rise = f" ({row.perplexity / table.reference_perplexity - 1:+.2%})" if table.reference_perplexity else ""
    return f"{row.perplexity:.2f}{rise}{'†' if row.perplexity_of else ''}"


def _ratio_cell(table: Table, workload: str) -> str:
    ours, best = table.ours.median(workload), table.best_peer(workload)
    return f"**{ours / rate:.2f}x** {best.name}" if ours and best and (rate := best.median(workload)) else "-"


def _share_cell(table: Table, workload: str, peaks: dict[str, float]) -> str:
    ours = table.ours.median(workload)
    return f"**{ours / table.limit(workload, peaks):.0%}**" if ours else "-"


def render_table(table: Table, peaks: dict[str, float]) -> str:
    names = table.workloads
    lines = [["engine", *names, "perplexity"], ["---", *["---:"] * (len(names) + 1)]]
    lines += [[row.name, *(_speed_cell(table, row, n) for n in names), _quality_cell(table, row)] for row in table.rows]
    if names:
        lines += [
            ["machine's limit", *(format_rate(table.limit(name, peaks)) for name in names), ""],
            ["**ours / best peer**", *(_ratio_cell(table, name) for name in names), ""],
            ["**ours / limit**", *(_share_cell(table, name, peaks) for name in names), ""],
        ]
    notes = [table.quality_note] if table.quality_note else []
    if table.reference_perplexity:
        notes.append(f"In brackets is the rise over transformers fp32, {table.reference_perplexity:.2f}.")
    for row in table.rows:
        if row.perplexity_of:
            notes.append(f"† Scored as {row.perplexity_of}.")
        if row.failure:
            notes.append(f"{row.name} failed: {row.failure}")
        if row.quality_failure:
            notes.append(f"{row.name} gave no perplexity: {row.quality_failure}")
    grid = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return "\n\n".join(
        filter(None, [f"### {table.model}, {table.precision}", grid, "\n".join(f"- {n}" for n in notes)])
    )


def render_header(run: Run) -> str:
    lines = [
        f"{run.cpu}, {run.threads} threads, {run.date}.",
        f"Versions: {', '.join(f'{name} {version}' for name, version in run.versions.items())}.",
    ]
    if run.peaks:
        arithmetic = ", ".join(f"{name} {run.peaks[name] / 1e9:,.0f}" for name in ("fp32", "bf16", "int8"))
        workloads = "; ".join(
            f"{name}, {w.requests} x ({w.prompt_tokens} prompt + {w.new_tokens} new)" for name, w in WORKLOADS.items()
        )
        lines += [
            f"Measured peaks: {run.peaks['bandwidth'] / 1e9:.1f} GB/s read; {arithmetic} Gop/s.",
            f"Workloads: {workloads}.",
            "Cells are new tokens/s with prompt time counted (prefill: prompt tokens/s): median ± half the range.",
            "Probe only: a scaled-down workload took this multiple of the best peer's time, so it was not run whole.",
            "Limit: each step costs max(bytes of weights and KV read / bandwidth, operations / peak).",
        ]
    return "\n".join(f"- {line}" for line in lines)


def render(run: Run) -> str:
    return "\n\n".join([render_header(run), *(render_table(table, run.peaks) for table in run.tables)])
