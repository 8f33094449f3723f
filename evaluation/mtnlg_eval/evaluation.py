"""Puts each task's items to a model, and gathers the results."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from mtnlg.errors import MtnlgError
from mtnlg.utils.cli import printable
from mtnlg_data.tables import Row
from mtnlg_eval.journal import Journal, digest
from mtnlg_eval.tasks.base import Data, Exam, Options, Task

if TYPE_CHECKING:
    from mtnlg_eval.model import MtnlgLM

_BATCH_SECONDS = 5.0  # About what an interruption loses.
_LARGEST_BATCH = 1024
_ENCODER_KINDS = ("labels:LabelExam", "written:AnswerExam")


def evaluate(model: MtnlgLM, tasks: Sequence[tuple[Task, Data]], options: Options, journal_path: Path) -> Row:
    """The `results`, `tasks` and `items` of a results file."""
    journal = Journal(journal_path, model.engine.identity)
    found: Row = {"results": {}, "tasks": {}, "items": {}}
    for task, data in tasks:
        try:
            if model.engine.is_encoder and task.kind not in _ENCODER_KINDS:
                raise MtnlgError("a BERT model writes no text. Use --tasks with squad, a GLUE task or a labelled file.")
            exam = open_exam(task, data, options, model)
            records = _sit(task.name, exam, journal)
        except MtnlgError as error:
            raise MtnlgError(f"{task.name}: {error}") from None
        results, facts = exam.summarize(records)
        sample = [f"a random sample of {len(records):,} in {exam.total:,}"] if len(records) < exam.total else []
        caveats = sample + data.caveats + facts.pop("caveats", [])
        found["results"][task.name], found["items"][task.name] = results, records
        found["tasks"][task.name] = {
            "protocol": exam.protocol,
            "metrics": list(task.metrics),
            "shots": options.shots if task.takes_shots else 0,
            "data": data.source,
            "items": len(records),
            "total": exam.total,
            "comparable": not caveats,
            "caveats": caveats,
            **facts,
        }
    return found


def open_exam(task: Task, data: Data, options: Options, model: MtnlgLM) -> Exam:
    module, name = task.kind.split(":")
    return getattr(import_module(f"mtnlg_eval.tasks.{module}"), name)(task, data, options, model)


def _sit(name: str, exam: Exam, journal: Journal) -> list[Row]:
    waiting = [item.request for item in exam.items if journal.get([name, item.request]) is None]
    if done := len(exam.items) - len(waiting):
        print(printable(f"{name}: carrying on after {done:,} of {len(exam.items):,} items"), file=sys.stderr)
    pause = 0.1 if sys.stderr.isatty() else 30  # A log needs few lines.
    with tqdm(
        desc=printable(name), total=len(exam.items), initial=done, unit="item", mininterval=pause, maxinterval=pause * 2
    ) as bar:
        size = 1
        while waiting:
            batch, waiting, started = waiting[:size], waiting[size:], time.monotonic()
            journal.add([[name, request] for request in batch], exam.ask(batch))
            bar.update(len(batch))
            fitting = int(size * _BATCH_SECONDS / max(time.monotonic() - started, 1e-3))
            size = max(1, min(fitting, size * 4, _LARGEST_BATCH))
    return [
        exam.mark(item, journal.get([name, item.request]) or {}) | {"asked": digest(item.request)}
        for item in exam.items
    ]
