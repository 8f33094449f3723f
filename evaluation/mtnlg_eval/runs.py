"""Scores one model, or each checkpoint of a run, and keeps the results."""

from __future__ import annotations

import re
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from mtnlg.checkpoint.manifest import MANIFEST
from mtnlg.checkpoint.runs import in_use, saved_steps
from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.utils.cli import printable
from mtnlg.utils.files import cache_folder
from mtnlg.utils.os_errors import naming
from mtnlg_eval.engines import is_url
from mtnlg_eval.response_cache import json_hash
from mtnlg_eval.results import Results, holds_other_data, read_results
from mtnlg_eval.tasks.base import Data, Options, Task

Flags = dict[str, Any]
Loaded = Sequence[tuple[Task, Data]]


def score_model(
    name: str,
    settings: Flags,
    tasks: Loaded,
    options: Options,
    output: Path | None,
    before_writing: Callable[[Results], None] | None = None,
) -> Results:
    from mtnlg_eval.evaluation import evaluate
    from mtnlg_eval.model import MtnlgLM

    folder = None if is_url(name) else find_model(name).folder  # Found once, as a live run's newest step moves on.
    step = re.fullmatch(r"step-([0-9]+)", folder.name) if folder else None
    with closing(MtnlgLM(str(folder or name), **settings)) as model:
        engine = model.engine
        if output:
            cache_file = output.with_name(f".{output.name}.partial")
        else:
            key = json_hash([engine.identity, [task.name for task, _ in tasks], asdict(options)])
            cache_file = cache_folder("evaluations") / f"{key}.partial"
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        with naming(output or cache_file):
            scores = evaluate(model, tasks, options, cache_file)
    scored = {"name": name, "description": engine.description, "context": engine.context, "step": step and int(step[1])}
    found = Results(model=scored, seed=options.seed, command=_command(settings, tasks, options), **scores)
    if before_writing:
        before_writing(found)
    if output:
        found.write(output)
    cache_file.unlink(missing_ok=True)
    return found


def score_checkpoints(run: Path, settings: Flags, tasks: Loaded, options: Options) -> dict[str, Results]:
    """A checkpoint that was already scored in the same way keeps its results, and any keeps its other tasks."""
    if not (steps := saved_steps(run)):
        raise MtnlgError(f"{run} has no saved steps. Name a run folder, or drop --every-checkpoint.")
    command, columns = _command(settings, tasks, options), {}
    for step, checkpoint in steps.items():
        output = run / "evaluations" / f"{checkpoint.name}.json"
        with in_use(checkpoint):
            if not checkpoint.exists():
                print(f"Step {step} is left out, as training has removed it.", file=sys.stderr)
                continue
            is_fresh = output.exists() and output.stat().st_mtime_ns >= (checkpoint / MANIFEST).stat().st_mtime_ns
            found = read_results(output) if is_fresh and not holds_other_data(output) else None
            if not found or found.command != command:
                found = score_model(str(checkpoint), settings, tasks, options, output, partial(_keep, output, found))
        columns[f"Step {step}"] = found
    return columns


def _keep(output: Path, earlier: Results | None, found: Results) -> None:
    """Nobody named `output`, so nothing in it is lost: its tasks join `found`, or else the file is copied aside."""
    is_replaced = not earlier or any(task in found.tasks for task in earlier.tasks)
    if earlier:
        found.keep_other_tasks(earlier)
    if is_replaced and output.exists():
        names = (output.parent / "replaced" / f"{output.stem}.{number}.json" for number in count(1))
        copy = next(name for name in names if not name.exists())
        copy.parent.mkdir(exist_ok=True)
        shutil.copy2(output, copy)
        print(printable(f"What {output} held before is kept in {copy}"), file=sys.stderr)


def read_columns(paths: Sequence[Path]) -> dict[str, Results]:
    """Each file under its name. A folder stands for its results, and a run for its evaluations."""
    files = []
    for path in paths:
        folder = path / "evaluations" if (path / "evaluations").is_dir() else path
        if not (inside := sorted(folder.glob("[!.]*.json")) if path.is_dir() else [path]) or not path.exists():
            raise MtnlgError(f"There are no results at {path}. Name a file that mtnlg-eval --out wrote.")
        files += inside
    stems_differ = len({path.stem for path in files}) == len(files)
    return {path.stem if stems_differ else str(path): read_results(path) for path in files}


def _command(settings: Flags, tasks: Loaded, options: Options) -> str:
    numerics = [settings.get(key) for key in ("backend", "dtype", "quantize", "cache_tokens")]
    numerics += filter(None, [settings.get("cache_dtype")])  # Left out at its default, so stored results still match.
    return json_hash([numerics, asdict(options), [(task.name, _content(data)) for task, data in tasks]])


def _content(data: Data) -> object:
    """Files may have been edited since, and the hub's data sets are too large to read for this."""
    return [data.rows, data.shots] if isinstance(data.rows, list) else [data.source, len(data.rows)]
