"""Shows the curation report in a terminal, and as a self-contained HTML page with no script."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jinja2

from mtnlg.utils.cli import printable
from mtnlg_data.tokenizing import unknown_warning

PAGE = "report.html"

_NAMES = {"empty": "empty", "bad": "bad", "other": "not usable text"}
_TERMINAL_EXCERPT = 100

Report = dict[str, Any]
Table = list[list[str]]


def print_report(report: Report) -> None:
    lines: list[str] = []
    for source in report["sources"]:
        lines += [*_aligned(_stages(report, source)), _skipped(source)]
        for stage, (sample, *_) in source["samples"].items():
            lines.append(f"  {_NAMES.get(stage, stage)}: {sample['origin']}: {sample['why']}".replace("\n", " "))
            if sample["text"]:
                lines.append(f"      {' '.join(sample['text'].split()):.{_TERMINAL_EXCERPT}}")
        lines.append("")
    print(printable("\n".join([*lines, *_aligned(_blend(report)), *_notes(report)])))


def page(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "static"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    views = {"blend": _blend, "notes": _notes, "stages": _stages, "skipped": _skipped, "names": _NAMES}
    return printable(templates.get_template(PAGE).render(report=report, **views))


def _stages(report: Report, source: Report) -> Table:
    read = source["stages"][0]["size"] or 1
    table = [[source["name"], "Documents", report["unit"].capitalize(), "Kept", "Dropped or changed"]]
    for number, row in enumerate(source["stages"]):
        affected = f"{row['affected']:,}" if number else ""
        table.append([row["stage"], f"{row['documents']:,}", f"{row['size']:,}", f"{row['size'] / read:.1%}", affected])
    return table


def _blend(report: Report) -> Table:
    return [["Blend", "Documents", report["unit"].capitalize(), "Share", "Epochs"]] + [
        [row["name"], f"{row['documents']:,}", f"{row['size']:,}", f"{row['share']:.1%}", f"{row['epochs']:,.2f}"]
        for row in report["sources"]
    ]


def _skipped(source: Report) -> str:
    return "Skipped: " + ", ".join(f"{source['skipped'][kind]:,} {name}" for kind, name in _NAMES.items())


def _notes(report: Report) -> Iterator[str]:
    yield f"Epochs are those of training on {report['training_size']:,} {report['unit']}."
    for source in report["sources"]:
        if not source["documents"]:
            yield f"Nothing is left of {source['name']}, so it is not in the blend."
        elif report["unit"] == "tokens" and (share := source["unknown_tokens"] / source["size"]):
            yield f"{share:.2%} of the tokens of {source['name']} are unknown{unknown_warning(share)}."
    if facts := report["classifier"]:
        yield (
            f"The quality classifier's cross-validated AUC is {facts['auc']:.3f}, "
            f"on {facts['good']:,} good and {facts['bad']:,} bad samples."
        )


def _aligned(table: Table) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
