"""Starts a contender, reads its steps as they come, and measures its memory from outside."""

from __future__ import annotations

import json
import os
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Result:
    speeds: list[float]  # Tokens a second, in each timed step.
    memory: int | None  # The peak, in bytes.

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)


@dataclass(frozen=True)
class Run:
    command: Sequence[str]
    environment: Mapping[str, str]
    log: Path
    metrics: Path  # It gets a line of JSON for each step.


def alone(run: Run, steps: int, stop: bool) -> Result:
    """The `steps` steps after the first, by the run's own clock. Without `stop`, it must end by itself."""
    with _started(run, signal.SIGKILL if stop else signal.SIGTERM) as process:
        if not stop:
            process.wait()
        lines = _await_step(run, process, steps + 1)[: steps + 1]
        peaks = [line["peak_memory"] for line in lines if "peak_memory" in line]  # Ours reports it on some steps only.
        return Result([line["tokens_per_s"] for line in lines[1:]], max(peaks, default=None))


def interleaved(runs: Sequence[Run], steps: int) -> list[Result]:
    """Each takes a step while the others are suspended, so that a change in the machine's load affects all alike."""
    with ExitStack() as stack:
        processes = []
        for run in runs:
            processes.append(stack.enter_context(_started(run, signal.SIGKILL)))
            _timed_step(run, processes[-1], 1)
        rounds = [
            [_timed_step(run, process, step) for run, process in zip(runs, processes, strict=True)]
            for step in range(2, steps + 2)
        ]
        return [
            Result(list(speeds), _peak_memory(process.pid))
            for speeds, process in zip(zip(*rounds, strict=True), processes, strict=True)
        ]


def _timed_step(run: Run, process: subprocess.Popen, step: int) -> float:
    """Tokens a second, until it has taken `step`."""
    before, began = _lines(run.metrics), time.perf_counter()
    os.killpg(process.pid, signal.SIGCONT)
    after = _await_step(run, process, max(step, len(before) + 1))
    os.killpg(process.pid, signal.SIGSTOP)
    return (after[-1]["tokens"] - (before[-1]["tokens"] if before else 0)) / (time.perf_counter() - began)


@contextmanager
def _started(run: Run, ending: signal.Signals) -> Iterator[subprocess.Popen]:
    with run.log.open("w") as log:
        process = subprocess.Popen(
            run.command, stdout=log, stderr=log, env=os.environ | run.environment, process_group=0
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, ending)
        process.wait()


def _await_step(run: Run, process: subprocess.Popen, step: int) -> list[dict]:
    while True:
        ended = process.poll() is not None
        if len(lines := _lines(run.metrics)) >= step:
            return lines
        if ended:
            raise RunFailed(f"it ended with status {process.returncode}:\n{run.log.read_text()[-2000:]}")
        time.sleep(0.05)


def _lines(metrics: Path) -> list[dict]:
    whole = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [json.loads(line) for line in whole if line.startswith('{"step"')]


def _peak_memory(pid: int) -> int:
    """Of a process and its children: what they hold now, shared pages once, plus how far each has been above it."""
    total, parent = 0, psutil.Process(pid)
    for process in (parent, *parent.children(recursive=True)):
        status = dict(re.findall(r"(Vm\w+):\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()))
        total += process.memory_full_info().pss + 1024 * (int(status["VmHWM"]) - int(status["VmRSS"]))
    return total
