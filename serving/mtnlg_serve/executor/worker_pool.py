"""Starts this host's workers, talks to them and to the other hosts, and notices when one dies or stalls."""

from __future__ import annotations

import contextlib
import logging
import select
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from time import monotonic
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg_serve.engine.messages import EngineOutput, Ready, Request
from mtnlg_serve.errors import Unavailable
from mtnlg_serve.executor.deployment import Deployment
from mtnlg_serve.executor.heartbeat import blame
from mtnlg_serve.executor.ipc import SIGN_OF_LIFE, encode
from mtnlg_serve.executor.multi_host.connection import Peer
from mtnlg_serve.executor.stats import FirstToken, Load
from mtnlg_serve.executor.worker_process import WorkerProcess, start_ranks

Event = Ready | list[EngineOutput] | MtnlgError  # An error is the last.

_TICK = 1.0  # Seconds between looks at the workers' state.
_LONGEST_STOP = 2.5  # Seconds for which a worker may be suspended.
_LONGEST_SLEEP = 4.5  # Seconds for which all workers may sleep while they have work.
_LONGEST_ECHO = 2.0  # Seconds in which to learn why a rank lost its connection to another.
_log = logging.getLogger(__name__)


class Dismissed(Unavailable):
    """The first host has stopped, as it was asked to."""


class WorkerPool:
    """No method blocks on a worker. What they report arrives in `events`, and then `notify` is called.

    Only the first host's pool is given requests. It passes them on to the other hosts' pools.
    """

    def __init__(self, deployment: Deployment, peers: Sequence[Peer] = ()) -> None:
        if sys.platform != "linux":
            raise MtnlgError("Worker processes need Linux. Elsewhere, use the LLM class with tp=1.")
        self.events: SimpleQueue[Event] = SimpleQueue()
        self.notify: Callable[[], object] = lambda: None
        self.load = Load()  # As last reported.
        self.first_tokens: deque[FirstToken] = deque(maxlen=4096)  # Bounded, as only a server takes them.
        self._deployment, self._peers, self._leads = deployment, peers, deployment.site.host == 0
        self._terms = deployment.terms() if peers else {}
        self._ranks: list[WorkerProcess] = []
        self._cut_off: dict[WorkerProcess, tuple[float, list[Any]]] = {}  # When, and in what words.
        self._commands: SimpleQueue[bytes | None] = SimpleQueue()
        self._wake_send, self._wake_recv = socket.socketpair()
        self._wake_send.setblocking(False)
        self._loaded: dict[int, Ready] = {}
        self._loading = len(deployment.ranks) + len(peers) * self._leads  # Ranks here, and other hosts.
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
        self._wake_send.close()

    def _send(self, command: bytes | None) -> None:
        if self._thread.is_alive():
            self._commands.put(command)
            with contextlib.suppress(OSError):  # It is already ringing, or nobody is left to hear.
                self._wake_send.send(b"!", socket.MSG_NOSIGNAL)

    def _emit(self, event: Event) -> None:
        self.events.put(event)
        self.notify()

    def _supervise(self) -> None:
        failure = None
        try:
            self._ranks.extend(start_ranks(self._deployment))
            self._tell_first_host("terms", self._terms)
            self._relay()
        except MtnlgError as error:
            failure = error
        except Exception as error:
            _log.debug("The workers' supervisor failed", exc_info=True)
            failure = Unavailable(f"The workers could not be run: {error!r}.")
        finally:
            for peer in self._peers:
                peer.leave(failure)
            if failure:
                self._emit(failure)
            for rank in self._ranks:
                rank.process.kill()
            for rank in self._ranks:
                rank.reap()
            self._wake_recv.close()

    def _tell_first_host(self, *message: Any) -> None:
        if not self._leads:
            self._peers[0].outbox += encode(*message)

    def _relay(self) -> None:
        poll, looked = select.poll(), monotonic()
        poll.register(self._wake_recv, select.POLLIN)
        members: list[WorkerProcess | Peer] = [*self._ranks, *self._peers]
        while True:
            for member in members:
                if member.outbox:
                    member.flush()
                poll.register(member.connection, select.POLLIN | (select.POLLOUT if member.outbox else 0))
            for rank in self._cut_off:
                poll.unregister(rank.connection)
            patience = max(looked + _TICK - monotonic(), 0) * 1000
            readable = {descriptor for descriptor, state in poll.poll(patience) if state != select.POLLOUT}
            if self._wake_recv.fileno() in readable and not self._take_commands():
                return
            for rank in self._ranks:
                if rank.connection.fileno() in readable:
                    self._hear(rank)
            for peer in self._peers:
                if peer.connection.fileno() in readable:
                    self._hear_host(peer)
            if (elapsed := monotonic() - looked) >= _TICK:
                looked += elapsed
                if elapsed < 2 * _TICK:
                    self._look(elapsed)
                else:  # This process was suspended itself, and perhaps the workers with it.
                    self._heard = looked

    def _take_commands(self) -> bool:
        self._wake_recv.recv(4096)
        while not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            if self._idle_at == self._sent:
                self._heard = monotonic()
            self._sent += 1
            for rank in self._ranks:
                rank.outbox += command
            for peer in self._peers:
                peer.outbox += command
        return True

    def _hear(self, rank: WorkerProcess) -> None:
        try:
            messages = rank.inbox.read()
        except EOFError:
            raise Unavailable(rank.exit_message()) from None
        for kind, *content in messages:
            if kind == "progress":
                updates, self._idle_at, load, first_tokens = content
                self._heard, self.load = monotonic(), Load(*load)
                self.first_tokens += first_tokens
                if updates:
                    self._emit([EngineOutput(*update) for update in updates])
            elif kind == "ready":
                self._loaded[rank.rank], self.load = Ready(*content[0]), Load(*content[1])
                self._count_loaded()
            elif kind == "cut off":
                self._cut_off[rank] = monotonic(), content
            else:
                raise MtnlgError(content[0]) if kind == "refused" else _crash(rank, *content)

    def _hear_host(self, peer: Peer) -> None:
        for kind, *content in peer.read():
            if kind in ("add", "cancel"):
                command = encode(kind, *content)
                for rank in self._ranks:
                    rank.outbox += command
            elif kind == "vitals":
                peer.note_vitals(*content)
            elif kind == "terms":
                _compare(self._terms, content[0], peer)
            elif kind == "ready":
                self._count_loaded()
            elif kind == "stopped":
                raise (Unavailable if self._leads else Dismissed)(f"{peer.name} was told to stop.")
            else:
                raise Unavailable(content[0] if content[0].startswith("Host ") else f"{peer.name}: {content[0]}")

    def _count_loaded(self) -> None:
        self._loading -= 1
        if not self._loading:
            self._tell_first_host("ready")
            self._emit(self._loaded[self._ranks[0].rank])

    def _look(self, elapsed: float) -> None:
        for rank in self._ranks:
            rank.stopped_for = rank.stopped_for + elapsed if rank.is_stopped() else 0.0
            if rank.stopped_for > _LONGEST_STOP:
                raise Unavailable(f"Rank {rank.rank} was suspended by a signal, and has not been continued.")
        for rank, (since, words) in self._cut_off.items():
            if monotonic() - since > _LONGEST_ECHO:
                raise _crash(rank, *words)
        monitors = [rank.monitor for rank in self._ranks]
        if not self._leads:
            slept = [monitor.has_slept() for monitor in monitors]
            self._tell_first_host("vitals", all(slept), [monitor.beats() for monitor in monitors])
            return
        for peer in () if self._loading else self._peers:
            peer.await_vitals(elapsed)
        has_work = self._idle_at != self._sent and not self._loading
        silence = monotonic() - self._heard if has_work else 0.0
        # One rank may sleep for long while it waits for another. If all do, none will wake the others.
        sleepers = sum(monitor.has_slept() for monitor in monitors) if silence > elapsed else 0
        all_slept = sleepers == len(monitors) and all(peer.has_slept for peer in self._peers)
        self._slept_for = self._slept_for + elapsed if all_slept else 0.0
        if self._slept_for > _LONGEST_SLEEP:
            raise Unavailable(f"{self._blame()} With work open, no rank has run for {self._slept_for:.0f} s.")
        timeout = self._deployment.settings.step_timeout
        if silence > timeout + SIGN_OF_LIFE:
            advice = "If steps are that slow, raise --step-timeout."
            raise Unavailable(f"{self._blame()} No step has finished in {timeout:g} s. {advice}")

    def _blame(self) -> str:
        return blame([rank.monitor for rank in self._ranks], [peer.beats for peer in self._peers])


def _crash(rank: WorkerProcess, summary: str, traceback: str) -> Unavailable:
    _log.error("Rank %d failed:\n%s", rank.rank, traceback)
    return Unavailable(f"Rank {rank.rank} failed with {summary}")


def _compare(ours: dict[str, Any], theirs: dict[str, Any], peer: Peer) -> None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            raise MtnlgError(
                f"{peer.name} has {name} {theirs.get(name)}, and host 0 has {value}. Run the same command, on the "
                "same files, on every host."
            )
