"""Runs each task's items on a model, and gathers the results."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg.utils.cli import printable
from mtnlg.utils.progress import ProgressDisplay
from mtnlg_data.tables import Row
from mtnlg_eval.model import MtnlgLM
from mtnlg_eval.response_cache import ResponseCache, json_hash
from mtnlg_eval.tasks.base import Data, Evaluator, Options, Task

_BATCH_SECONDS = 5.0  # About what an interruption loses.
_LARGEST_BATCH = 1024
_ENCODER_KINDS = ("labels:LabelEvaluator", "generative:AnswerEvaluator")


def evaluate(model: MtnlgLM, tasks: Sequence[tuple[Task, Data]], options: Options, cache_path: Path) -> Row:
    """The `results`, `tasks` and `items` of a results file."""
    cache = ResponseCache(cache_path, model.engine.identity)
    found: Row = {"results": {}, "tasks": {}, "items": {}}
    for task, data in tasks:
        try:
            if model.engine.is_encoder and task.kind not in _ENCODER_KINDS:
                raise MtnlgError("a BERT model writes no text. Use --tasks with squad, a GLUE task or a labelled file.")
            evaluator = build_evaluator(task, data, options, model)
            records = _run_items(task.name, evaluator, cache)
        except MtnlgError as error:
            raise MtnlgError(f"{task.name}: {error}") from None
        (results, facts), total = evaluator.summarize(records), evaluator.total
        sample = [f"a random sample of {len(records):,} in {total:,}"] if len(records) < total else []
        caveats = sample + data.caveats + facts.pop("caveats", [])
        found["results"][task.name], found["items"][task.name] = results, records
        found["tasks"][task.name] = {
            "protocol": evaluator.protocol,
            "metrics": list(task.metrics),
            "shots": options.shots if task.takes_shots else 0,
            "data": data.source,
            "items": len(records),
            "total": total,
            "comparable": not caveats,
            "caveats": caveats,
            **facts,
        }
    return found


def build_evaluator(task: Task, data: Data, options: Options, model: MtnlgLM) -> Evaluator:
    module, name = task.kind.split(":")
    return getattr(import_module(f"mtnlg_eval.tasks.{module}"), name)(task, data, options, model)


def _run_items(name: str, evaluator: Evaluator, cache: ResponseCache) -> list[Row]:
    waiting = [item.request for item in evaluator.items if cache.get([name, item.request]) is None]
    if done := len(evaluator.items) - len(waiting):
        print(printable(f"{name}: carrying on after {done:,} of {len(evaluator.items):,} items"), file=sys.stderr)
    with ProgressDisplay() as progress:
        bar, size = progress.add_task(name, total=len(evaluator.items), completed=done), 1
        while waiting:
            batch, waiting, started = waiting[:size], waiting[size:], time.monotonic()
            cache.add([[name, request] for request in batch], evaluator.run_requests(batch))
            progress.advance(bar, len(batch))
            fitting = int(size * _BATCH_SECONDS / max(time.monotonic() - started, 1e-3))
            size = max(1, min(fitting, size * 4, _LARGEST_BATCH))
    return [
        evaluator.score(item, cache.get([name, item.request]) or {}) | {"asked": json_hash(item.request)}
        for item in evaluator.items
    ]
