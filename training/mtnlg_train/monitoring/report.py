"""report.html: one page with no script and no outside file, for one run or several."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import yaml

from mtnlg.errors import MtnlgError
from mtnlg.utils.cli import printable
from mtnlg.utils.files import user_path
from mtnlg_train.monitoring.history import Column, History, is_number
from mtnlg_train.monitoring.plots import COLOURS, Line, Mark, plot
from mtnlg_train.planner import units
from mtnlg_train.run.folder import METRICS, RECIPE

REPORT = "report.html"
_STYLE = Path(__file__).parent / "static" / "report.css"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_LISTED = 20
_MOST_RANK_ROWS = 64
_NOT_FRACTIONS = ("perplexity", "bits", "loss")
_TASK_METRICS = {"acc": "accuracy", "f1": "F1", "pearson": "Pearson correlation"}
_NOTHING = "\N{EN DASH}"


def write_report(runs: Sequence[Path], out: Path | None = None) -> Path:
    """By default one run's page goes in its folder, and several runs' page in the working folder."""
    runs = [user_path(run) for run in runs]
    for run in runs:
        if not (run / METRICS).is_file():
            cause = f"has no {METRICS}" if run.is_dir() else "is not a folder" if run.exists() else "does not exist"
            raise MtnlgError(f"{run} {cause}. Name the folder of a run, such as runs/gpt2-124m.")
    out = user_path(out) if out else runs[0] / REPORT if len(runs) == 1 else Path(REPORT)
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise MtnlgError(f"--out {out} must name an .html file when it goes with --report.")
    histories = [History(run) for run in runs]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, render(histories))
    except OSError as error:
        raise MtnlgError(f"Could not write {out}: {error.strerror or error}. Name another file with --out.") from error
    return out


def replace_file(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, even if two processes write it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def render(runs: Sequence[History]) -> str:
    names = _names(runs)
    labels = [f'<span class="key run{n % COLOURS}"></span>{_text(name)}' for n, name in enumerate(names)]
    ranks = [run.ranks() for run in runs]
    sections = {
        "Summary": _summary(runs, ranks, labels),
        "Training": _training(runs, labels),
        "Scores": _scores(runs, labels),
        "Skipped steps and roll-backs": "".join(map(_incidents, runs, labels)),
        "Peak memory by rank": "".join(map(_memory, ranks, labels)),
        "Recipe": _recipes(runs, labels),
    }
    problems = (f"{label}: {_text(text)}" for run, label in zip(runs, labels, strict=True) for text in run.problems)
    title = _text(", ".join(names))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">'
        f"<title>{title}: training report</title><style>{_STYLE.read_text('utf-8')}</style></head>\n"
        f"<body><h1>{title}</h1>\n"
        + "".join(f'<p class="problem">{problem}</p>\n' for problem in problems)
        + "".join(f"<section><h2>{name}</h2>{body}</section>\n" for name, body in sections.items() if body)
        + "</body></html>\n"
    )


def _text(value: Any) -> str:
    return escape(printable(str(value)))


def _shown(value: Any, form: Callable[[Any], str] = units.figure) -> str:
    return form(value) if is_number(value) else _NOTHING


def _names(runs: Sequence[History]) -> list[str]:
    names = [run.run.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [str(run.run) for run in runs]


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    """Every cell is already HTML."""
    body = "".join(f"<tr><th>{row[0]}</th>{''.join(f'<td>{cell}</td>' for cell in row[1:])}</tr>" for row in rows)
    top = "".join(f"<th>{cell}</th>" for cell in head)
    return f'<div class="table {kind}"><table><thead><tr>{top}</tr></thead><tbody>{body}</tbody></table></div>'


def _summary(runs: Sequence[History], ranks: Sequence[dict[str, Any]], labels: Sequence[str]) -> str:
    def median(run: History, key: str) -> float | None:
        return statistics.median(run.columns[key].values) if run.columns[key].values else None

    head = ["Run", "Parameters", "Steps", "Tokens", "Loss", "Validation perplexity", "Tokens/s", "Model FLOP/s"]
    rows, notes = [], ["Loss and perplexity are the latest; speeds are medians."]
    for run, facts, label in zip(runs, ranks, labels, strict=True):
        rows.append(
            [
                label,
                _shown(facts.get("parameters")),
                f"{run.last_step:,}",
                _shown(run.last("tokens"), "{:,.0f}".format),
                _shown(run.last("loss"), "{:.4f}".format),
                _shown(
                    run.last("validation_perplexity"), lambda value: f"{value:,.2f}" if value < 1e9 else f"{value:.3g}"
                ),
                _shown(median(run, "tokens_per_s")),
                _shown(median(run, "model_flops_per_s"), units.flops),
                _shown(median(run, "utilisation"), "{:.1%}".format),
            ]
        )
        if is_number(peak := facts.get("peak_flops_per_s", "")):
            notes.append(f"{label}: utilisation is of {units.flops(peak)}, from {_text(facts.get('peak_source'))}.")
    return _table([*head, "Utilisation"], rows) + f'<p class="note">{"<br>".join(notes)}</p>'


def _training(runs: Sequence[History], labels: Sequence[str]) -> str:
    marks = []
    for number, run in enumerate(runs):
        marks += [Mark(number, "skip", step, f"step {step:,} was skipped") for step in run.skipped]
        marks += [Mark(number, "rollback", at, f"rolled back from step {at:,} to {to:,}") for at, to in run.rollbacks()]
    end = max(run.last_step for run in runs)

    def lines(key: str) -> list[Line]:
        return [Line(number, run.columns[key]) for number, run in enumerate(runs)]

    figures = [
        plot("Loss", lines("loss"), end, marks, "wide"),
        plot("Validation perplexity", lines("validation_perplexity"), end, scale="wide"),
        *(plot(f"Validation {name}", lines(f"validation_{key}"), end) for key, name in _TASK_METRICS.items()),
        plot("Speed, tokens/s", lines("tokens_per_s"), end, scale="from zero"),
        plot("Utilisation", lines("utilisation"), end, scale="from zero", percent=True),
        plot("Gradient norm", lines("grad_norm"), end, marks, "wide"),
        plot("Learning rate", lines("lr"), end, scale="from zero"),
        plot("Loss scale", lines("loss_scale"), end, marks, "wide"),
    ]
    if not any(figures):
        return "<p>No step has been recorded yet.</p>"
    legend = list(labels) if len(runs) > 1 else []
    signs = {"skip": "\N{BLACK UP-POINTING TRIANGLE} skipped step", "rollback": "\N{BROKEN BAR} roll-back"}
    legend += [sign for kind, sign in signs.items() if any(mark.kind == kind for mark in marks)]
    if any('class="band"' in figure for figure in figures):
        legend.append("A line is the mean of nearby steps, and its band their range.")
    keys = "".join(f"<span>{item}</span>" for item in legend)
    return f'<p class="legend">{keys}</p><div class="plots">{"".join(figures)}</div>'


def _scores(runs: Sequence[History], labels: Sequence[str]) -> str:
    scores, end = [run.scores() for run in runs], max(run.last_step for run in runs)
    rows, figures = [], []
    for task, metric in dict.fromkeys(key for found in scores for key in found):
        columns = [found.get((task, metric), Column()) for found in scores]
        in_range = all(0 <= value <= 1 for column in columns for value in column.values)
        percent = in_range and not any(word in metric for word in _NOT_FRACTIONS)
        form = "{:.1%}" if percent else "{:.5g}"
        cells = [
            f"{form.format(c.values[-1])} <small>at step {c.steps[-1]:,.0f}</small>" if c.values else _NOTHING
            for c in columns
        ]
        rows.append([f"{_text(task)} <small>{_text(metric)}</small>", *cells])
        if any(len(column.values) > 1 for column in columns):
            lines = [Line(number, column) for number, column in enumerate(columns)]
            title = printable(f"{task}: {metric}")
            figures.append(plot(title, lines, end, (), "linear" if percent else "wide", percent))
    return _table(["Task", *labels], rows, "narrow") + f'<div class="plots">{"".join(figures)}</div>' if rows else ""


def _incidents(run: History, label: str) -> str:
    def listed(items: list[str]) -> str:
        return ", ".join(items[:_MOST_LISTED]) + (", \N{HORIZONTAL ELLIPSIS}" if len(items) > _MOST_LISTED else ".")

    sentences = []
    if skipped := [str(step) for step in run.skipped]:
        sentences.append(f"{len(skipped):,} skipped step{'s' * (len(skipped) > 1)}: {listed(skipped)}")
    if rollbacks := [f"from step {at} to {to}" for at, to in run.rollbacks()]:
        sentences.append(f"{len(rollbacks):,} roll-back{'s' * (len(rollbacks) > 1)}: {listed(rollbacks)}")
    return "".join(f"<p>{label}: {sentence}</p>" for sentence in sentences)


def _memory(facts: dict[str, Any], label: str) -> str:
    listed = facts["ranks"] if isinstance(facts.get("ranks"), list) else []
    ranks = [rank for rank in listed if isinstance(rank, dict) and is_number(rank.get("peak_memory"))]
    if not ranks:
        return ""
    note = "reserved on each GPU" if facts.get("device") == "cuda" else "resident in each process"
    note += f", up to step {_shown(facts.get('step'), '{:,}'.format)}."
    if len(ranks) > _MOST_RANK_ROWS:
        note += f" Of {len(ranks):,} ranks, this is the fullest of each pipeline stage."
        fullest = {str(rank.get("pp")): rank for rank in sorted(ranks, key=lambda rank: rank["peak_memory"])}
        ranks = [rank for rank in ranks if fullest[str(rank.get("pp"))] is rank]
    most = max(1, *(rank["peak_memory"] for rank in ranks))
    rows = [
        [
            *(_text(rank.get(key)) for key in ("rank", "host", "tp", "pp", "dp")),
            units.size(rank["peak_memory"]),
            f'<span class="bar" style="width:{10 * rank["peak_memory"] / most:.2f}em"></span>',
        ]
        for rank in ranks
    ]
    return f'<p class="note">{label}: {note}</p>' + _table(
        ["Rank", "Host", "tp", "pp", "dp", "Peak", ""], rows, "narrow"
    )


def _recipes(runs: Sequence[History], labels: Sequence[str]) -> str:
    """Several runs' differences come first."""
    texts = [
        (run.run / RECIPE).read_text("utf-8-sig", "replace") if (run.run / RECIPE).is_file() else "" for run in runs
    ]
    whole = "".join(
        f"<details><summary>{label}: {RECIPE}</summary><pre>{_text(text)}</pre></details>"
        for text, label in zip(texts, labels, strict=True)
        if text
    )
    recipes = [_settings(text) for text in texts] if len(runs) > 1 else []
    keys = dict.fromkeys(key for recipe in recipes for key in recipe)
    rows = [[key, *(recipe.get(key, _NOTHING) for recipe in recipes)] for key in keys]
    different = [[_text(cell) for cell in row] for row in rows if len(set(row[1:])) > 1]
    return (_table(["Keys that differ", *labels], different, "wrapped") if different else "") + whole


def _settings(text: str) -> dict[str, str]:
    """Each key's value as the file spells it."""
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return {}
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    spelled = [[" ".join(text[n.start_mark.index : n.end_mark.index].split()) for n in pair] for pair in pairs]
    return dict(spelled)
