"""Starts the worker processes, talks to them, and notices when one dies or stalls."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from queue import SimpleQueue
from time import monotonic
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg_serve.backends.base import RankLink
from mtnlg_serve.engine.channel import SIGN_OF_LIFE, Inbox, encode
from mtnlg_serve.engine.deployment import Deployment
from mtnlg_serve.engine.gauges import FirstToken, Load
from mtnlg_serve.engine.messages import Ready, Request, Update
from mtnlg_serve.engine.pulse import Monitor, blame
from mtnlg_serve.errors import Unavailable

Event = Ready | list[Update] | MtnlgError  # An error is the last.

_TICK = 1.0  # Seconds between looks at the workers' state.
_LONGEST_STOP = 2.5  # Seconds for which a worker may be suspended.
_LONGEST_SLEEP = 4.5  # Seconds for which all workers may sleep while they have work.
_log = logging.getLogger(__name__)


class _Rank:
    def __init__(self, deployment: Deployment, rank: int, files: list[int], pulse: int) -> None:
        self.rank, self.stopped_for = rank, 0.0
        self.connection, theirs = socket.socketpair()
        with theirs:
            arguments = map(str, (theirs.fileno(), pulse, os.getpid()))
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mtnlg_serve.engine.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), pulse, *files],
                process_group=0,  # Ctrl-C is for the front end, which ends the workers when it is done with them.
                env=os.environ | {"OMP_NUM_THREADS": str(deployment.placements[rank].threads)},
            )
        self.connection.setblocking(False)
        self.inbox, self.monitor = Inbox(self.connection), Monitor(self.process.pid, pulse)
        *memories, store = files
        links = [RankLink(rank, deployment.settings.tp, memory, f"/proc/self/fd/{store}") for memory in memories]
        self.outbox = bytearray(encode(deployment.model_dump(mode="json"), *map(asdict, links)))

    def flush(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):  # A death shows on the reading side.
            del self.outbox[: self.connection.send(self.outbox, socket.MSG_NOSIGNAL)]

    def is_stopped(self) -> bool:
        try:
            return os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return False

    def obituary(self) -> str:
        status = self.process.wait()
        if status >= 0:
            return f"Rank {self.rank} exited with status {status}."
        hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
        return f"Rank {self.rank} was killed by signal {-status} ({signal.strsignal(-status)}).{hint}"


class WorkerPool:
    """No method blocks on a worker. What they report arrives in `events`, and then `notify` is called."""

    def __init__(self, deployment: Deployment) -> None:
        if sys.platform != "linux":
            raise MtnlgError("Worker processes need Linux. Elsewhere, use the LLM class with tp=1.")
        self.events: SimpleQueue[Event] = SimpleQueue()
        self.notify: Callable[[], object] = lambda: None
        self.load = Load()  # As last reported.
        self.first_tokens: deque[FirstToken] = deque(maxlen=4096)  # Bounded, as only a server takes them.
        self._deployment = deployment
        self._ranks: list[_Rank] = []
        self._pulses: list[int] = []
        self._commands: SimpleQueue[bytes | None] = SimpleQueue()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._loaded: list[Ready] = []
        self._sent = 0
        self._idle_at: int | None = 0  # How many commands the engine had applied when it went idle.
        self._heard = monotonic()  # When the engine last reported, or was given work while idle.
        self._slept_for = 0.0
        # The parent-death signal comes when the starting *thread* ends, so this one starts the workers.
        self._thread = threading.Thread(target=self._supervise, name="mtnlg-workers", daemon=True)
        self._thread.start()

    def add(self, requests: Sequence[Request]) -> None:
        self._send(encode("add", [request.model_dump(mode="json", exclude_defaults=True) for request in requests]))

    def cancel(self, choices: Sequence[tuple[int, int | None]]) -> None:
        """Drop each (request, choice); None stands for all of its choices."""
        self._send(encode("cancel", choices))

    def close(self) -> None:
        self._send(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._bell.close()

    def _send(self, command: bytes | None) -> None:
        if self._thread.is_alive():
            self._commands.put(command)
            with contextlib.suppress(OSError):  # It is already ringing, or nobody is left to hear.
                self._bell.send(b"!", socket.MSG_NOSIGNAL)

    def _emit(self, event: Event) -> None:
        self.events.put(event)
        self.notify()

    def _supervise(self) -> None:
        try:
            self._start()
            self._relay()
        except MtnlgError as error:
            self._emit(error)
        except Exception as error:
            _log.debug("The workers' supervisor failed", exc_info=True)
            self._emit(Unavailable(f"The workers could not be run: {error!r}."))
        finally:
            for rank in self._ranks:
                rank.process.kill()
            for rank in self._ranks:
                rank.process.wait()
                rank.connection.close()
            for pulse in self._pulses:
                os.close(pulse)
            self._ear.close()

    def _start(self) -> None:
        # Files without names, so that nothing outlives a killed server.
        files = [os.memfd_create(f"mtnlg-{purpose}") for purpose in ("model", "draft", "rendezvous")]
        try:
            for rank in range(self._deployment.settings.tp):
                self._pulses.append(os.memfd_create("mtnlg-pulse"))
                self._ranks.append(_Rank(self._deployment, rank, files, self._pulses[-1]))
        finally:
            for file in files:
                os.close(file)

    def _relay(self) -> None:
        poll, looked = select.poll(), monotonic()
        poll.register(self._ear, select.POLLIN)
        while True:
            for rank in self._ranks:
                if rank.outbox:
                    rank.flush()
                poll.register(rank.connection, select.POLLIN | (select.POLLOUT if rank.outbox else 0))
            patience = max(looked + _TICK - monotonic(), 0) * 1000
            readable = {descriptor for descriptor, state in poll.poll(patience) if state != select.POLLOUT}
            if self._ear.fileno() in readable and not self._take_commands():
                return
            for rank in self._ranks:
                if rank.connection.fileno() in readable:
                    self._hear(rank)
            if (elapsed := monotonic() - looked) >= _TICK:
                looked += elapsed
                if elapsed < 2 * _TICK:
                    self._look(elapsed)
                else:  # This process was suspended itself, and perhaps the workers with it.
                    self._heard = looked

    def _take_commands(self) -> bool:
        self._ear.recv(4096)
        while not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            if self._idle_at == self._sent:
                self._heard = monotonic()
            self._sent += 1
            for rank in self._ranks:
                rank.outbox += command
        return True

    def _hear(self, rank: _Rank) -> None:
        try:
            messages = rank.inbox.read()
        except EOFError:
            raise Unavailable(rank.obituary()) from None
        for kind, *content in messages:
            if kind == "progress":
                updates, self._idle_at, load, first_tokens = content
                self._heard, self.load = monotonic(), Load(*load)
                self.first_tokens += first_tokens
                if updates:
                    self._emit([Update(*update) for update in updates])
            elif kind == "ready":
                self._loaded.append(Ready(*content[0]))
                self.load = Load(*content[1])
                if len(self._loaded) == len(self._ranks):
                    self._emit(self._loaded[0])
            else:
                raise self._failure(rank, kind, content)

    def _failure(self, rank: _Rank, kind: str, content: list[Any]) -> MtnlgError:
        for other in self._ranks:  # A rank whose partner is killed fails too, and may be heard first.
            with contextlib.suppress(subprocess.TimeoutExpired):
                if other is not rank and other.process.wait(0.02) < 0:
                    return Unavailable(other.obituary())
        if kind == "refused":
            return MtnlgError(content[0])
        _log.error("Rank %d failed:\n%s", rank.rank, content[1])
        return Unavailable(f"Rank {rank.rank} failed with {content[0]}")

    def _look(self, elapsed: float) -> None:
        for rank in self._ranks:
            rank.stopped_for = rank.stopped_for + elapsed if rank.is_stopped() else 0.0
            if rank.stopped_for > _LONGEST_STOP:
                raise Unavailable(f"Rank {rank.rank} was suspended by a signal, and has not been continued.")
        has_work = self._idle_at != self._sent and len(self._loaded) == len(self._ranks)
        silence = monotonic() - self._heard if has_work else 0.0
        monitors = [rank.monitor for rank in self._ranks]
        # One rank may sleep for long while it waits for another. If all do, none will wake the others.
        sleepers = sum(monitor.has_slept() for monitor in monitors) if silence > elapsed else 0
        self._slept_for = self._slept_for + elapsed if sleepers == len(monitors) else 0.0
        if self._slept_for > _LONGEST_SLEEP:
            raise Unavailable(f"{blame(monitors)} With work open, no rank has run for {self._slept_for:.0f} s.")
        timeout = self._deployment.settings.step_timeout
        if silence > timeout + SIGN_OF_LIFE:
            advice = "If steps are that slow, raise --step-timeout."
            raise Unavailable(f"{blame(monitors)} No step has finished in {timeout:g} s. {advice}")
