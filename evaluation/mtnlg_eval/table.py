"""Results as Markdown tables, which also read well in a terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from mtnlg.utils.cli import printable
from mtnlg_data.tables import Row
from mtnlg_eval.published import published
from mtnlg_eval.results import Results, is_fraction


def scores_table(columns: Mapping[str, Results]) -> str:
    """A column for each evaluation, then the published figures, then how each task was run."""
    rows: dict[tuple[str, int, str], dict[str, str]] = defaultdict(dict)
    for title, found in columns.items():
        for task, info in found.tasks.items():
            for metric in info.metrics:
                value, error = (found.results[task].get(key) for key in (metric, f"{metric}_stderr"))
                cell = _number(metric, value) + ("" if error is None else f" ± {_number(metric, error)}")
                rows[task, info.shots, metric][title] = cell + ("" if info.comparable else " *")
    order = list(dict.fromkeys(task for task, _, _ in rows))
    keys = sorted(rows, key=lambda key: (order.index(key[0]), key[1]))
    figures = [published(task, metric, shots) for task, shots, metric in keys]
    models = [name for name in published("", "", 0) if any(each[name] for each in figures)]
    lines = [
        [
            *(task, metric + " %" * is_fraction(metric), str(shots)),
            *(rows[task, shots, metric].get(title, "") for title in columns),
            *(_published(metric, theirs[name]) for name in models),
        ]
        for (task, shots, metric), theirs in zip(keys, figures, strict=True)
    ]
    table = _markdown(["Task", "Metric", "Shots", *columns, *models], lines, 2)
    legend = "± is one standard error."
    if models:
        legend += f" Published figures: {', '.join(models)}."
    if any(not each.comparable for found in columns.values() for each in found.tasks.values()):
        legend += " * is not comparable with published figures."
    notes = dict.fromkeys(note for found in columns.values() for note in _notes(found))
    return printable("\n".join([table, "", legend, "", *notes]))


def changes_table(columns: Mapping[str, Results]) -> str | None:
    """Each evaluation against the first, on the items that both were asked. Pairs show far smaller effects."""
    (base_title, base), *others = columns.items()
    lines = []
    for task in base.tasks:
        for title, found in others:
            before = {record["id"]: record for record in base.items[task]}
            pairs = [(before[each["id"]], each) for each in found.items.get(task, []) if each["id"] in before]
            if pairs := [(old, new) for old, new in pairs if old.get("asked") == new.get("asked")]:
                lines.append([task, title, f"{len(pairs):,}", *_changes(pairs, base.tasks[task].metrics[0])])
    if not lines:
        return None
    header = ["Task", f"Against {base_title}", "Items", "Changed answers", "Log-likelihood shift", "Mean size of shift"]
    return printable(_markdown(header, lines, 2))


def _changes(pairs: list[tuple[Row, Row]], metric: str) -> list[str]:
    def answer(record: Row) -> object:
        keys = ["choice_norm"] * (metric == "acc_norm") + ["choice", "answer", "summary"]
        return next((record[key] for key in keys if key in record), record.get("metrics", {}).get("acc"))

    changed = "" if answer(pairs[0][0]) is None else str(sum(answer(old) != answer(new) for old, new in pairs))
    shifts = [
        after - before
        for old, new in pairs
        for before, after in zip(old.get("loglikelihoods", []), new.get("loglikelihoods", []), strict=False)
    ]
    return [changed, f"{fmean(shifts):+.3f}", f"{fmean(map(abs, shifts)):.3f}"] if shifts else [changed, "", ""]


def _notes(found: Results) -> Iterator[str]:
    for task, info in found.tasks.items():
        facts = info.model_dump()
        parts = [info.protocol, f"{info.items:,} item{'s' * (info.items != 1)}"]
        if "window" in facts:
            parts.append("per {unit}, window {window:,}, stride {stride:,}, {tokens:,} tokens scored".format(**facts))
        if facts.get("truncated"):
            parts.append(f"{facts['truncated']:,} lost their start to fit {found.model.context:,} tokens")
        caveats = f" * {'; '.join(info.caveats)}." if info.caveats else ""
        yield f"- {task}: {'; '.join(parts)}.{caveats}"


def _number(metric: str, value: float | None) -> str:
    if value is None:
        return ""
    if is_fraction(metric):
        return f"{100 * value:.2f}"
    return f"{value:.4f}" if "perplexity" not in metric else f"{value:.2f}" if value < 1e6 else f"{value:.2e}"


def _published(metric: str, value: float | None) -> str:
    """With the digits that its source gives."""
    return "" if value is None else f"{100 * value:.2f}".removesuffix("0") if is_fraction(metric) else f"{value:g}"


def _markdown(header: list[str], lines: Sequence[list[str]], left: int) -> str:
    """The first `left` columns are aligned to the left."""
    rows = [[cell.replace("|", "\\|").replace("\n", " ") for cell in row] for row in (header, *lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * (width - 1) + ("-" if at < left else ":") for at, width in enumerate(widths)])
    padded = [[x.ljust(widths[at]) if at < left else x.rjust(widths[at]) for at, x in enumerate(row)] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)
