"""Results as Markdown."""

from collections.abc import Sequence

from genbench.quality import LONG_WINDOW
from genbench.results import Row, Run, Table
from genbench.workloads import ALL_WORKLOADS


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


def _quality_cell(row: Row, perplexity: float | None, reference: float | None) -> str:
    if perplexity is None:
        return "failed" if row.quality_failure else "-"
    rise = f" ({perplexity / reference - 1:+.2%})" if reference else ""
    return f"{perplexity:.2f}{rise}{'†' if row.perplexity_of else ''}"


def _ratio_cell(ours: Row, tables: Sequence[Table], workload: str) -> str:
    peers = [(best.median(workload) or 0, best.name) for table in tables if (best := table.best_peer(workload))]
    if not (peers and (rate := ours.median(workload))):
        return "-"
    best_rate, name = max(peers)
    return f"**{rate / best_rate:.2f}x** {name}"


def _share_cell(rate: float | None, whole: float | None) -> str:
    return f"**{rate / whole:.0%}**" if rate and whole else "-"


def _summary_lines(table: Table, peaks: dict[str, float], others: Sequence[Table]) -> list[list[str]]:
    names, ours = table.workloads, table.ours
    lines = [
        ["machine's limit", *(format_rate(table.limit(name, peaks)) for name in names)],
        ["**ours / best peer**", *(_ratio_cell(ours, [table], name) for name in names)],
        *(
            [f"**{row.name} / best peer**", *(_ratio_cell(row, [table], name) for name in names)]
            for row in table.all_ours[1:]
            if row.rates
        ),
        ["**ours / limit**", *(_share_cell(ours.median(name), table.limit(name, peaks)) for name in names)],
    ]

    def for_passage(label: str, cell: str) -> None:
        lines.append([f"**{label}**", *(cell if name == "passage" else "" for name in names)])

    if "passage" in names and others and table.precision != "bf16":
        precisions = " or ".join(each.precision for each in (table, *others))
        for_passage(f"ours / best peer at {precisions}", _ratio_cell(ours, [table, *others], "passage"))
    if "passage" in names and "prefill" in names:
        for_passage("ours / our prefill", _share_cell(ours.median("passage"), ours.median("prefill")))
    return lines


def render_table(table: Table, peaks: dict[str, float], others: Sequence[Table] = ()) -> str:
    """`others` are the same model's tables at other precisions."""
    names, has_long = table.workloads, any(row.long_perplexity for row in table.rows)
    heads = ["engine", *names, "perplexity", *[f"at {LONG_WINDOW:,}"] * has_long]
    lines = [heads, ["---", *["---:"] * (len(heads) - 1)]]
    for row in table.rows:
        cells = [row.name, *(_speed_cell(table, row, name) for name in names)]
        cells.append(_quality_cell(row, row.perplexity, table.reference_perplexity))
        lines.append(cells + [_quality_cell(row, row.long_perplexity, table.long_reference_perplexity)] * has_long)
    if names:
        lines += [cells + [""] * (len(heads) - len(cells)) for cells in _summary_lines(table, peaks, others)]
    notes = [table.quality_note] if table.quality_note else []
    if references := [f"{x:.2f}" for x in (table.reference_perplexity, table.long_reference_perplexity) if x]:
        notes.append(f"In brackets is the rise over transformers fp32, {' and '.join(references)}.")
    for row in table.rows:
        if row.perplexity_of:
            notes.append(f"† Scored as {row.perplexity_of}.")
        if row.failure:
            notes.append(f"{row.name} failed: {row.failure}")
        if row.quality_failure:
            notes.append(f"{row.name} gave no perplexity: {row.quality_failure}")
    grid = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return "\n\n".join(
        filter(None, [f"### {table.model}, {table.precision}", grid, "\n".join(f"- {n}" for n in dict.fromkeys(notes))])
    )


def render_header(run: Run) -> str:
    lines = [
        f"{run.cpu}, {run.threads} threads, {run.date}.",
        f"Versions: {', '.join(f'{name} {version}' for name, version in run.versions.items())}.",
    ]
    if run.peaks:
        arithmetic = ", ".join(f"{name} {run.peaks[name] / 1e9:,.0f}" for name in ("fp32", "bf16", "int8"))
        workloads = "; ".join(
            f"{name}, {w.requests} x ({w.prompt_tokens} prompt + {w.new_tokens} new)"
            for name, w in ALL_WORKLOADS.items()
        )
        lines += [
            f"Measured peaks: {run.peaks['bandwidth'] / 1e9:.1f} GB/s read; {arithmetic} Gop/s.",
            f"Workloads: {workloads}.",
            "Cells are new tokens/s (prefill and passage: prompt tokens/s): median ± half the range.",
            "Both the prompts and the decoding are timed, but in deep only the decoding.",
            "Probe only: a scaled-down workload took this multiple of the best peer's time, so it was not run whole.",
            "Limit: each step costs max(bytes of weights and KV read / bandwidth, operations / peak).",
        ]
    return "\n".join(f"- {line}" for line in lines)


def render(run: Run) -> str:
    parts = [render_header(run)]
    for table in run.tables:
        others = [each for each in run.tables if each.model == table.model and each is not table]
        parts.append(render_table(table, run.peaks, others))
    return "\n\n".join(parts)
