"""Scores each saved checkpoint with `mtnlg-eval`, in a process that watches the run folder. No rank waits for it."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mtnlg.checkpoint.manifest import MANIFEST
from mtnlg.checkpoint.runs import in_use, saved_steps
from mtnlg.utils.cli import printable
from mtnlg.utils.host import die_with_parent
from mtnlg_train.config.recipe import Recipe

_COMMAND = [sys.executable, "-P", "-m", "mtnlg_eval"]
_POLL_SECONDS = 1.0


def evaluation_errors(values: Mapping[str, Any]) -> list[str]:
    """What is wrong with the recipe's tasks or their data."""
    if not values.get("evaluate") or not {"evaluate_data", "evaluate_limit"} <= values.keys():
        return []
    checked = subprocess.run([*_COMMAND, "--check", *_flags(values)], capture_output=True, text=True, errors="replace")
    return [f"evaluate: {line}" for line in _cause(checked).split("\n")] if checked.returncode else []


@contextmanager
def evaluating(recipe: Recipe, run: Path) -> Iterator[None]:
    """Wraps all of training, on one host. Only a run that reaches its last step waits for the scores that remain."""
    if not recipe.evaluate:
        yield
        return
    command = [sys.executable, "-P", "-m", __name__, str(run.absolute()), *_flags(dict(recipe))]
    # Its own process group, so that a signal meant for training does not reach it and one kill ends all of it.
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
    try:
        yield
        if recipe.last_step in saved_steps(run):
            if _unscored(run):
                print("Waiting for the last scores. Ctrl-C leaves them to the next launch.", flush=True)
            watcher.communicate(b"\n")
    finally:
        if watcher.poll() is None:
            os.killpg(watcher.pid, signal.SIGKILL)
            watcher.communicate()


def _flags(values: Mapping[str, Any]) -> list[str]:
    given = {"tasks": ",".join(values["evaluate"]), "data": values["evaluate_data"], "limit": values["evaluate_limit"]}
    return [f"--{flag}={value}" for flag, value in given.items() if value is not None]


def _cause(failed: subprocess.CompletedProcess[str]) -> str:
    if failed.returncode == -signal.SIGKILL:
        return "mtnlg-eval was killed, perhaps for lack of memory."
    message = failed.stderr.partition("mtnlg-eval: error: ")[2].strip() or failed.stderr.strip().split("\n")[-1]
    return message.replace("--data DIR", "evaluate_data") or f"mtnlg-eval ended with status {failed.returncode}."


def _results_file(checkpoint: Path) -> Path:
    return checkpoint.parent.parent / "evaluations" / f"{checkpoint.name}.json"


def _unscored(run: Path) -> list[tuple[Path, int]]:
    """Checkpoints and when they were saved. A step that is saved again, after a rollback, is scored again."""
    found = []
    for checkpoint in saved_steps(run).values():
        with suppress(FileNotFoundError):  # Training has just removed it.
            saved, results = (checkpoint / MANIFEST).stat().st_mtime_ns, _results_file(checkpoint)
            if not results.exists() or results.stat().st_mtime_ns < saved:
                found.append((checkpoint, saved))
    return found


def _watch(run: Path, flags: list[str]) -> None:
    """Score checkpoints until none is left and training is over, which a line on stdin signals."""
    tried: set[tuple[Path, int]] = set()
    while True:
        over = bool(select.select([sys.stdin], [], [], 0)[0])
        if waiting := [each for each in _unscored(run) if each not in tried]:
            tried.add(waiting[0])
            threads = [] if over else [f"--threads={max(1, len(os.sched_getaffinity(0)) // 4)}"]
            _score(run, waiting[0][0], flags + threads)
        elif over:
            return
        else:
            select.select([sys.stdin], [], [], _POLL_SECONDS)


def _score(run: Path, checkpoint: Path, flags: list[str]) -> None:
    from mtnlg_train.monitoring.report import write_report

    results = _results_file(checkpoint)
    with in_use(checkpoint):
        scored = subprocess.run(
            [*_COMMAND, str(checkpoint), f"--out={results}", *flags],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},  # Training needs all of the GPUs' memory.
            preexec_fn=die_with_parent,
        )
    if scored.returncode:
        cause = _cause(scored) if checkpoint.exists() else "training removed it first. Use a smaller evaluate_limit."
        print(printable(f"Could not score {checkpoint}: {cause}"), file=sys.stderr, flush=True)
    else:
        write_report([run])
        print(printable(f"Scored {checkpoint.name}: {results}"), flush=True)


if __name__ == "__main__":
    die_with_parent()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It writes to the terminal from outside the foreground group.
    os.nice(5)
    _watch(Path(sys.argv[1]), sys.argv[2:])
