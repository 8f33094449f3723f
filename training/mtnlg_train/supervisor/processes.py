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
from mtnlg_train.console import clear_live_line
from mtnlg_train.supervisor.hang_diagnosis import Finding, examine, offer_stacks, verdict
from mtnlg_train.supervisor.heartbeat import StallTimer
from mtnlg_train.supervisor.rank_info import RankInfo

Work = Callable[[RankInfo], None]

_TICK_SECONDS = 0.2
_SECONDS_TO_FIND_FIRST_CAUSE = 1.0
_SECONDS_TO_DIE = 10.0
_LOST_PEER_WORDS = ("gloo", "nccl", "connection", "broken pipe")


class Failure(NamedTuple):
    message: str
    trace: str = ""  # Only for an error that we did not foresee.
    restartable: bool = True  # False where a restart would only meet it again.
    lost_peer: bool = False  # Most likely the echo of another rank's failure.
    when: float = 0.0  # 0 for a death, which comes before any report of it.


class OtherHosts(Protocol):
    """The ranks that are not this process's children."""

    seconds_to_find_first_cause: float

    def failure(self) -> Failure | None: ...

    def inquire(self, seconds: float) -> None:
        """Have every rank examined for a stall. The verdict comes back as a failure."""


class Rank:
    """A child process, as its parent sees it."""

    def __init__(self, work: Work, place: RankInfo, name: str) -> None:
        self.place, self.name = place, name
        self._stillness = StallTimer()
        place.heartbeat.beat("while starting", 0, math.inf)
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        context = multiprocessing.get_context("fork")
        self.report, writer = context.Pipe(duplex=False)
        self.process = context.Process(target=self._main, args=(work, os.getpid(), writer))
        self.process.start()
        writer.close()

    def outcome(self) -> Failure | None:
        """Once it has reported or ended."""
        if self.report.poll():
            try:
                return Failure(*json.loads(self.report.recv_bytes()))
            except (EOFError, OSError):
                pass
        self.process.join()
        return Failure(self._obituary(status)) if (status := self.process.exitcode) else None

    def overdue_seconds(self) -> float:
        """Its allowance, once that has run out; otherwise 0."""
        heartbeat = self.place.heartbeat
        return heartbeat.allowance if self._stillness.seconds(heartbeat.beats) > heartbeat.allowance else 0

    def finding(self) -> Finding:
        assert self.process.pid
        suspicion, cause = examine(self.process.pid, self._stacks)
        return Finding(suspicion, self.name, self.place.heartbeat.when, cause)

    def close(self) -> None:
        self.process.join(_SECONDS_TO_DIE)  # One that hangs in the kernel must not hold back the message.
        self.report.close()
        self._stacks.close()

    def _main(self, work: Work, parent: int, report: Connection) -> None:
        place = self.place
        die_with_parent()
        if os.getppid() != parent:
            os._exit(1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
        offer_stacks(self._stacks)
        os.environ.update(RANK=str(place.rank), LOCAL_RANK=str(place.local_rank), WORLD_SIZE=str(place.ranks))
        try:
            work(place)
            return
        except MtnlgError as error:
            failure = Failure(str(error), restartable=False)
        except Exception as error:
            lost_peer = isinstance(error, RuntimeError) and any(word in str(error).lower() for word in _LOST_PEER_WORDS)
            failure = Failure(
                f"{self.name} failed {place.heartbeat.when}: {type(error).__name__}: {error}",
                "" if isinstance(error, OSError) else traceback.format_exc(),
                lost_peer=lost_peer,
            )
        report.send_bytes(json.dumps(failure._replace(when=time.monotonic())).encode())
        os._exit(1)

    def _obituary(self, status: int) -> str:
        cause = f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else ""
        memory = ", which is also what happens when memory runs out" * (status == -signal.SIGKILL)
        return f"{self.name} {cause or f'exited with status {status}'} {self.place.heartbeat.when}{memory}."


@contextmanager
def forked(work: Work, places: Sequence[RankInfo], host: str = "") -> Iterator[list[Rank]]:
    """None outlives the block."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads do not survive the fork, and it would warn.
    gc.freeze()  # Collections in the ranks would otherwise copy every page of the imported modules.
    ranks: list[Rank] = []
    with ExitStack() as cleanup:
        cleanup.callback(gc.unfreeze)
        cleanup.callback(clear_live_line)
        try:
            for place in places:
                ranks.append(Rank(work, place, rank_name(place.rank, host)))
                cleanup.callback(ranks[-1].close)
            yield ranks
        finally:
            for rank in ranks:
                rank.process.kill()


def rank_name(rank: int, host: str = "") -> str:
    return f"Rank {rank} on {host}" if host else f"Rank {rank}"


def first_failure(ranks: Sequence[Rank], others: OtherHosts | None = None) -> Failure | None:
    """Wait for the ranks to end. When one fails, its peers fail too, and may be heard from first."""
    running, deadline = list(ranks), math.inf
    failures: list[Failure] = []
    while (running or (failures and others)) and time.monotonic() < deadline:
        # A process that a rank started may hold its pipe open, so the pipe alone would not show a death.
        ready = wait([rank.report for rank in running], _TICK_SECONDS)
        for rank in [rank for rank in running if rank.report in ready or not rank.process.is_alive()]:
            running.remove(rank)
            if failure := rank.outcome():
                failures.append(failure)
                patience = others.seconds_to_find_first_cause if others and failure.lost_peer else 0
                deadline = min(deadline, time.monotonic() + max(patience, _SECONDS_TO_FIND_FIRST_CAUSE))
        if any(not failure.trace for failure in failures):
            break
        if others and (failure := others.failure()):
            return failure
        if not failures and (seconds := max((rank.overdue_seconds() for rank in running), default=0)):
            if not others:
                return Failure(verdict([rank.finding() for rank in running], seconds))
            others.inquire(seconds)
    return min(failures, key=lambda failure: (failure.lost_peer, failure.when), default=None)
