"""The report in a terminal, and as a page with no script and no outside file."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from importlib.resources import files
from typing import Any

from mtnlg.utils.cli import printable
from mtnlg_data.tokenizing import unknown_doubt

PAGE = "report.html"

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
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
    body = ["<h1>Curated corpus</h1><h2>Blend</h2>", _table(_blend(report))]
    body += [f"<p>{_text(note)}</p>" for note in _notes(report)]
    for source in report["sources"]:
        body += [f"<h2>{_text(source['name'])}</h2>", _table(_stages(report, source)), f"<p>{_skipped(source)}</p>"]
        for stage, samples in source["samples"].items():
            body.append(f"<details><summary>Samples: {_text(_NAMES.get(stage, stage))}</summary>")
            for sample in samples:
                quote = f"<blockquote>{_text(sample['text'])}</blockquote>" if sample["text"] else ""
                body.append(f"<p><small>{_text(sample['origin'])}</small><br>{_text(sample['why'])}</p>{quote}")
            body.append("</details>")
    style = files(__package__).joinpath("static/report.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>Curated corpus</title><style>{style}</style></head><body>\n" + "\n".join(body) + "\n</body></html>\n"
    )


def _stages(report: Report, source: Report) -> Table:
    read = source["stages"][0]["size"] or 1
    return [
        [source["name"], "Documents", report["unit"].capitalize(), "Kept", "Dropped or changed"],
        *(
            [
                row["stage"],
                f"{row['documents']:,}",
                f"{row['size']:,}",
                f"{row['size'] / read:.1%}",
                f"{row['affected']:,}" if number else "",
            ]
            for number, row in enumerate(source["stages"])
        ),
    ]


def _blend(report: Report) -> Table:
    return [
        ["Blend", "Documents", report["unit"].capitalize(), "Share", "Epochs"],
        *(
            [row["name"], f"{row['documents']:,}", f"{row['size']:,}", f"{row['share']:.1%}", f"{row['epochs']:,.2f}"]
            for row in report["sources"]
        ),
    ]


def _skipped(source: Report) -> str:
    return "Skipped: " + ", ".join(f"{source['skipped'][kind]:,} {name}" for kind, name in _NAMES.items())


def _notes(report: Report) -> Iterator[str]:
    yield f"Epochs are those of training on {report['training_size']:,} {report['unit']}."
    for source in report["sources"]:
        if not source["documents"]:
            yield f"Nothing is left of {source['name']}, so it is not in the blend."
        elif report["unit"] == "tokens" and (share := source["unknown_tokens"] / source["size"]):
            yield f"{share:.2%} of the tokens of {source['name']} are unknown{unknown_doubt(share)}."
    if facts := report["classifier"]:
        yield (
            f"The quality classifier's cross-validated AUC is {facts['auc']:.3f}, "
            f"on {facts['good']:,} good and {facts['bad']:,} bad samples."
        )


def _aligned(table: Table) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()


def _table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(table[0], 'th')}{''.join(row(cells, 'td') for cells in table[1:])}</table>"


def _text(value: str) -> str:
    return escape(printable(value))
