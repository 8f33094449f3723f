"""Forks ranks, and says which one failed first, when and why."""

from __future__ import annotations

import gc
import json
import math
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, Protocol

from mtnlg.errors import MtnlgError
from mtnlg.utils.host import die_with_parent
from mtnlg.utils.os_errors import explain
from mtnlg.utils.supervision import StackDump, exit_message
from mtnlg_train.console import clear_live_line
from mtnlg_train.supervisor.hang_diagnosis import STACK_DUMP_SIGNAL, Diagnosis, diagnose, hang_message
from mtnlg_train.supervisor.heartbeat import StallTimer
from mtnlg_train.supervisor.rank_info import RankInfo

Work = Callable[[RankInfo], None]

_TICK_SECONDS = 0.2
_SECONDS_TO_FIND_FIRST_CAUSE = 1.0
_SECONDS_TO_DIE = 10.0
_LOST_PEER_WORDS = ("gloo", "nccl", "connection", "broken pipe")


class Failure(NamedTuple):
    message: str
    trace: str = ""  # Only for an unexpected error.
    restartable: bool = True  # False where a restart would fail in the same way.
    lost_peer: bool = False  # Most likely caused by another rank's failure.
    when: float = 0.0  # 0 for a death, which comes before any report of it.


class OtherHosts(Protocol):
    """The ranks that are not this process's children."""

    seconds_to_find_first_cause: float

    def failure(self) -> Failure | None: ...

    def report_hang(self, seconds: float) -> None:
        """Have every rank examined for a hang. The diagnosis comes back from `failure`."""


class RankProcess:
    """A child process, as its parent sees it."""

    def __init__(self, work: Work, info: RankInfo, name: str) -> None:
        self.info, self.name = info, name
        self._stall_timer = StallTimer()
        info.heartbeat.begin("while starting", 0, math.inf)
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self._stack_dump = StackDump(self._stacks.fileno(), STACK_DUMP_SIGNAL)
        context = multiprocessing.get_context("fork")
        self.report, writer = context.Pipe(duplex=False)
        self.process = context.Process(target=self._main, args=(work, os.getpid(), writer))
        self.process.start()
        writer.close()

    def outcome(self) -> Failure | None:
        """Its failure, if any. Call once it has reported or ended."""
        if self.report.poll():
            try:
                return Failure(*json.loads(self.report.recv_bytes()))
            except (EOFError, OSError):
                pass
        self.process.join()
        status = self.process.exitcode
        return Failure(exit_message(self.name, status, self.info.heartbeat.when)) if status else None

    def overdue_seconds(self) -> float:
        """Its heartbeat's timeout, once that has passed; otherwise 0."""
        heartbeat = self.info.heartbeat
        return heartbeat.timeout if self._stall_timer.seconds(heartbeat.beats) > heartbeat.timeout else 0

    def diagnose(self) -> Diagnosis:
        assert self.process.pid
        state, cause = diagnose(self.process.pid, self._stack_dump)
        return Diagnosis(state, self.name, self.info.heartbeat.when, cause)

    def close(self) -> None:
        self.process.join(_SECONDS_TO_DIE)  # One that hangs in the kernel must not hold back the message.
        self.report.close()
        self._stacks.close()

    def _main(self, work: Work, parent: int, report: Connection) -> None:
        info = self.info
        die_with_parent(parent)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
        self._stack_dump.enable(all_threads=True)
        os.environ.update(RANK=str(info.rank), LOCAL_RANK=str(info.local_rank), WORLD_SIZE=str(info.ranks))
        try:
            work(info)
            return
        except MtnlgError as error:
            failure = Failure(str(error), restartable=False)
        except Exception as error:
            lost_peer = isinstance(error, RuntimeError) and any(word in str(error).lower() for word in _LOST_PEER_WORDS)
            failure = Failure(
                f"{self.name} failed {info.heartbeat.when}: {type(error).__name__}: {explain(error)}",
                "" if isinstance(error, OSError) else traceback.format_exc(),
                lost_peer=lost_peer,
            )
        report.send_bytes(json.dumps(failure._replace(when=time.monotonic())).encode())
        os._exit(1)


@contextmanager
def forked(work: Work, infos: Sequence[RankInfo], host: str = "") -> Iterator[list[RankProcess]]:
    """Fork a process for each rank. None outlives the context."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads do not survive the fork, and it would warn.
    gc.freeze()  # Collections in the ranks would otherwise copy every page of the imported modules.
    ranks: list[RankProcess] = []
    with ExitStack() as cleanup:
        cleanup.callback(gc.unfreeze)
        cleanup.callback(clear_live_line)
        try:
            for info in infos:
                ranks.append(RankProcess(work, info, rank_name(info.rank, host)))
                cleanup.callback(ranks[-1].close)
            yield ranks
        finally:
            for rank in ranks:
                rank.process.kill()


def rank_name(rank: int, host: str = "") -> str:
    return f"Rank {rank} on {host}" if host else f"Rank {rank}"


def first_failure(ranks: Sequence[RankProcess], others: OtherHosts | None = None) -> Failure | None:
    """Wait for the ranks to end. When one fails, its peers fail too, and may report first."""
    running, deadline = list(ranks), math.inf
    failures: list[Failure] = []
    while (running or (failures and others)) and time.monotonic() < deadline:
        # A process that a rank started may hold its pipe open, so the pipe alone would not show a death.
        ready = wait([rank.report for rank in running], _TICK_SECONDS)
        for rank in [rank for rank in running if rank.report in ready or not rank.process.is_alive()]:
            running.remove(rank)
            if failure := rank.outcome():
                failures.append(failure)
                grace = others.seconds_to_find_first_cause if others and failure.lost_peer else 0
                deadline = min(deadline, time.monotonic() + max(grace, _SECONDS_TO_FIND_FIRST_CAUSE))
        if any(not failure.trace for failure in failures):
            break
        if others and (failure := others.failure()):
            return failure
        if not failures and (seconds := max((rank.overdue_seconds() for rank in running), default=0)):
            if not others:
                return Failure(hang_message([rank.diagnose() for rank in running], seconds))
            others.report_hang(seconds)
    return min(failures, key=lambda failure: (failure.lost_peer, failure.when), default=None)
