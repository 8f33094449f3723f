"""Runs each part in a forked process with a time limit: first the checks, side by side, then the timings, alone."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from gpucheck.host import CheckFailed, Host
from gpucheck.report import Report
from mtnlg.errors import MtnlgError
from mtnlg.utils.host import die_with_parent

CHECK_THREADS = 2
_CHECK_BYTES = 6 << 30  # Of GPU memory. Only two checks, in fp32, need a little more.
_STACK_SIGNAL = signal.SIGUSR2


class Part(NamedTuple):
    name: str
    run: Callable[[Host], str]  # Returns what it found, in a line, or raises.
    seconds: float  # A check's limit. A timing has at least this, and also what earlier parts left over.
    is_timing: bool = False
    one_gpu: bool = False
    needs: tuple[str, ...] = ()


def fork(work: Callable[[], object]) -> BaseProcess:
    def main() -> None:
        die_with_parent(parent)
        work()

    parent, process = os.getpid(), multiprocessing.get_context("fork").Process(target=main)
    process.start()
    return process


class _Running:
    def __init__(self, part: Part, host: Host, gpu: int | None, deadline: float, report: Report) -> None:
        self._part, self._host, self._report, self.gpu, self.deadline = part, host, report, gpu, deadline
        self._began = time.monotonic()
        report.update(part.name, "running")
        self.process = fork(self._main)

    def finish(self) -> None:
        late = self.process.is_alive()
        if late:
            os.kill(self.process.pid, _STACK_SIGNAL)
            self.process.join(0.3)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # Its own session, with any rank that it left.
        self.process.join(3)
        status = "out of time" if late else "FAILED" if self.process.exitcode else "passed"
        self._report.update(self._part.name, status, time.monotonic() - self._began)

    def _main(self) -> None:
        os.setsid()
        with self._report.log(self._part.name).open("a") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
                stream.reconfigure(line_buffering=True)
        faulthandler.enable()
        faulthandler.register(_STACK_SIGNAL)
        if self.gpu is not None and not self._host.is_toy:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[self.gpu] if visible else str(self.gpu)
        if not self._part.is_timing:
            import torch

            os.environ["OMP_NUM_THREADS"] = str(CHECK_THREADS)
            torch.set_num_threads(CHECK_THREADS)
        try:
            print(self._part.run(self._host))
        except (CheckFailed, MtnlgError) as error:
            sys.exit(str(error))


def run_parts(parts: Sequence[Part], host: Host, report: Report, end: float, pace: float) -> None:
    """All is over by `end`. `pace` multiplies each part's seconds."""
    timings = [part for part in parts if part.is_timing]

    def before(later: Sequence[Part]) -> float:
        return end - pace * sum(part.seconds for part in later)

    slots = len(os.sched_getaffinity(0)) * 3 // 4  # A check mostly waits for Triton's compiler, on one core.
    if host.card:
        slots = min(slots, host.gpus * (host.card.memory // _CHECK_BYTES))
    _run_together([part for part in parts if not part.is_timing], host, report, max(1, slots), before(timings), pace)
    for index, part in enumerate(timings):
        _run_together([part], host, report, 1, before(timings[index + 1 :]), pace)


def _run_together(waiting: list[Part], host: Host, report: Report, slots: int, end: float, pace: float) -> None:
    running: list[_Running] = []
    try:
        while running or (waiting and time.monotonic() < end):
            while waiting and len(running) < slots and (now := time.monotonic()) < end:
                part, busy = waiting.pop(0), [each.gpu for each in running]
                gpu = min(range(host.gpus), key=busy.count) if part.one_gpu else None
                deadline = end if part.is_timing else min(end, now + pace * part.seconds)
                running.append(_Running(part, host, gpu, deadline, report))
            wait([each.process.sentinel for each in running], 0.2)  # A rank that lives on holds the sentinel open.
            for each in [each for each in running if not each.process.is_alive() or time.monotonic() > each.deadline]:
                running.remove(each)
                each.finish()
    finally:
        for each in running:
            each.finish()
