"""Starts this host's ranks and watches them, or runs the one rank that torchrun started."""

from __future__ import annotations

import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from mtnlg.errors import MtnlgError
from mtnlg_train.display import clear_live_line
from mtnlg_train.job import Job

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_FIND_FIRST_CAUSE = 1.0


@dataclass(frozen=True)
class Place:
    """One rank's place among all ranks, and among those of its host."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    store: str | None = None  # The file where ranks meet; None for torchrun's rendezvous.


def torchrun_place() -> Place | None:
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if not all(name in os.environ for name in names[:3]):
        return None
    values = [os.environ.get(name, "1") for name in names]
    if not all(value.isdecimal() for value in values):
        raise MtnlgError(f"{', '.join(names)} must be whole numbers, as torchrun sets them. Unset them otherwise.")
    rank, ranks, local_rank, local_ranks = map(int, values)
    return Place(rank, ranks, local_rank, local_ranks)


def launch(job: Job, place: Place | None) -> None:
    from mtnlg_train.devices import choose_accelerator

    def work(place: Place) -> None:
        from mtnlg_train.worker import run_rank

        run_rank(job, place)

    ranks = job.recipe.layout.ranks
    accelerator = choose_accelerator(place.local_rank + 1 if place else ranks)
    if place:
        work(place)
        return
    if accelerator == "cpu":  # On GPUs, importing DeepSpeed may start CUDA, which does not survive a fork.
        for module in ("mtnlg_train.worker", "torch._dynamo"):  # Every torch optimizer imports the latter.
            importlib.import_module(module)
    fork_ranks(ranks, work)


def fork_ranks(count: int, work: Callable[[Place], None]) -> None:
    """Run `work` in `count` processes. The first failure ends them all."""
    for interface in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(interface, "lo")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads do not survive the fork, and it would warn.
    gc.freeze()  # Collections in the ranks would otherwise copy every page of the imported modules.
    context = multiprocessing.get_context("fork")
    processes: list[BaseProcess] = []
    reports: list[Connection] = []
    with tempfile.TemporaryFile() as store:  # It has no name and needs no port, so nothing can be left behind.
        try:
            for rank in range(count):
                reader, writer = context.Pipe(duplex=False)
                place = Place(rank, count, rank, count, f"/proc/self/fd/{store.fileno()}")
                process = context.Process(target=_rank_main, args=(work, place, os.getpid(), writer))
                process.start()
                writer.close()
                processes.append(process)
                reports.append(reader)
            failure = _first_failure(processes, reports)
        finally:
            for started in processes:
                started.kill()
            for started in processes:
                started.join()
            clear_live_line()
    if failure:
        print(failure.trace, end="", file=sys.stderr)
        raise MtnlgError(failure.message)


@dataclass(frozen=True, order=True)
class _Failure:
    when: float
    message: str
    trace: str = ""  # Only for an error that we did not foresee.


def _rank_main(work: Callable[[Place], None], place: Place, launcher: int, report: Connection) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher answers Ctrl-C.
    os.environ.update(RANK=str(place.rank), LOCAL_RANK=str(place.rank), WORLD_SIZE=str(place.ranks))
    try:
        work(place)
        return
    except MtnlgError as error:
        message, trace = str(error), ""
    except Exception as error:
        message = f"Rank {place.rank} failed: {type(error).__name__}: {error}"
        trace = "" if isinstance(error, OSError) else traceback.format_exc()
    report.send_bytes(json.dumps([time.monotonic(), message, trace]).encode())
    os._exit(1)


def _first_failure(processes: list[BaseProcess], reports: list[Connection]) -> _Failure | None:
    """Wait for the ranks to end. When one fails, its peers fail too, and may be heard from first."""
    running = list(reports)
    failures: list[_Failure] = []
    while running and (ready := wait(running, _SECONDS_TO_FIND_FIRST_CAUSE if failures else None)):
        for report in [report for report in running if report in ready]:
            running.remove(report)
            rank = reports.index(report)
            try:
                failures.append(_Failure(*json.loads(report.recv_bytes())))
            except (EOFError, OSError):
                processes[rank].join()
                if status := processes[rank].exitcode:
                    failures.append(_Failure(0, _obituary(rank, status)))
        if any(not failure.trace for failure in failures):
            break
    return min(failures, default=None)


def _obituary(rank: int, status: int) -> str:
    cause = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
    if status < 0:
        cause += f" ({signal.strsignal(-status)})"
    if status == -signal.SIGKILL:
        cause += ", which is also what happens when memory runs out"
    return f"Rank {rank} {cause}. The same command resumes from the newest checkpoint."
