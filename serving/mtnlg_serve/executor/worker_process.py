"""The worker processes of this host, as their supervisor holds them."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict

from mtnlg_serve.backends.base import RankInfo
from mtnlg_serve.executor.deployment import Deployment
from mtnlg_serve.executor.heartbeat import HeartbeatMonitor
from mtnlg_serve.executor.ipc import Inbox, encode


class WorkerProcess:
    def __init__(self, deployment: Deployment, rank: int, files: list[int]) -> None:
        """`files` are the shared memory of the model and of its draft model, and the host's store."""
        self.rank, self.stopped_for = rank, 0.0
        settings, site, local_rank = deployment.settings, deployment.site, deployment.ranks.index(rank)
        self._heartbeat = os.memfd_create("mtnlg-pulse")
        self.connection, theirs = socket.socketpair()
        with theirs:
            arguments = map(str, (theirs.fileno(), self._heartbeat, os.getpid()))
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mtnlg_serve.executor.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), self._heartbeat, *files],
                process_group=0,  # Ctrl-C is for the front end, which ends the workers when it is done with them.
                env=os.environ | {"OMP_NUM_THREADS": str(deployment.placements[local_rank].threads)},
            )
        self.connection.setblocking(False)
        self.inbox, self.monitor = Inbox(self.connection), HeartbeatMonitor(self.process.pid, self._heartbeat)
        *memories, store = files
        stage, tensor_rank = divmod(rank, settings.tp)
        rendezvous = site.run or f"/proc/self/fd/{store}"
        links = [
            RankInfo(tensor_rank, settings.tp, memory, rendezvous, stage, settings.pp, local_rank, site.interface)
            for memory in memories
        ]
        self.outbox = bytearray(encode(deployment.model_dump(mode="json"), *map(asdict, links)))

    def flush(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):  # A death shows on the reading side.
            del self.outbox[: self.connection.send(self.outbox, socket.MSG_NOSIGNAL)]

    def is_stopped(self) -> bool:
        try:
            return os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return False

    def exit_message(self) -> str:
        status = self.process.wait()
        if status >= 0:
            return f"Rank {self.rank} exited with status {status}."
        hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
        return f"Rank {self.rank} was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"

    def reap(self) -> None:
        self.process.wait()
        self.connection.close()
        os.close(self._heartbeat)


def start_ranks(deployment: Deployment) -> Iterator[WorkerProcess]:
    files: dict[str, int] = {}  # They have no names, so that nothing outlives a killed server.
    try:
        for rank in deployment.ranks:
            purposes = (f"stage-{rank // deployment.settings.tp}", "draft", "rendezvous")
            files |= {purpose: os.memfd_create(f"mtnlg-{purpose}") for purpose in purposes if purpose not in files}
            yield WorkerProcess(deployment, rank, [files[purpose] for purpose in purposes])
    finally:
        for file in files.values():
            os.close(file)
