"""Starts a contender, reads its steps as they come, and measures its memory from outside."""

from __future__ import annotations

import json
import os
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Mapping, Sequence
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


def measure(
    command: Sequence[str], environment: Mapping[str, str], log: Path, metrics: Path, steps: int, stop: bool = True
) -> Result:
    """The `steps` steps after the first, read from `metrics`. Without `stop`, the command must end by itself."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment, process_group=0)
    try:
        while process.poll() is None and not (stop and len(_lines(metrics)) > steps):
            time.sleep(0.5)
        lines = _lines(metrics)[1 : steps + 1]
        if len(lines) < steps:
            raise RunFailed(f"it ended with status {process.returncode}:\n{log.read_text()[-2000:]}")
        on_gpu = lines[-1].get("gpu_bytes")
        memory = on_gpu or (_peak_memory(process.pid) if process.poll() is None else None)
        return Result([line["tokens_per_s"] for line in lines], memory)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL if stop else signal.SIGTERM)
        process.wait()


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
