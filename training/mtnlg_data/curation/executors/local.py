"""Runs a phase on this machine's cores."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor

from mtnlg.errors import MtnlgError
from mtnlg.utils.host import die_with_parent
from mtnlg_data.curation.config import Config
from mtnlg_data.curation.work import PhaseStep

Runner = Callable[[PhaseStep, Path], None]  # Given a folder for logs, it returns when every task has ended.

_inherited: LocalPipelineExecutor


@contextmanager
def local_runner(config: Config) -> Iterator[Runner]:
    workers = config.workers or len(os.sched_getaffinity(0))

    def run(work: PhaseStep, logs: Path) -> None:
        tasks = len(work.items)
        _Executor([work], tasks, min(workers, tasks), str(logs), skip_completed=False).run()

    yield run


class _Executor(LocalPipelineExecutor):
    """datatrove's own pool hangs if a worker is killed, and outlives a killed parent."""

    def run(self) -> None:
        others = set(multiprocessing.active_children())
        with ProcessPoolExecutor(
            self.workers, multiprocessing.get_context("fork"), _start, (self, os.getpid())
        ) as pool:
            try:
                for task in [pool.submit(_run_task, rank) for rank in range(self.tasks)]:
                    task.result()
            except BrokenProcessPool:
                raise MtnlgError(
                    "A worker was killed, perhaps for lack of memory. Run the same command to carry on, "
                    "with fewer --workers if it happens again."
                ) from None
            except BaseException:
                for worker in set(multiprocessing.active_children()) - others:
                    worker.kill()
                raise


def _start(executor: _Executor, parent: int) -> None:
    global _inherited
    _inherited = executor
    die_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.


def _run_task(rank: int) -> None:
    _inherited._run_for_rank(rank)
