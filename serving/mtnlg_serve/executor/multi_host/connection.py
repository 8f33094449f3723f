"""The connection between the first host's supervisor and another's. It carries the same lines as a worker's."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from time import monotonic
from typing import Any

from mtnlg_serve.errors import Unavailable
from mtnlg_serve.executor.ipc import Inbox, encode

_LONGEST_SILENCE = 10  # Seconds for which the other host's kernel may fail to answer ours.
_NEWS_LASTS = 2.5  # Seconds.


class Peer:
    """Another host."""

    def __init__(self, host: int, connection: socket.socket) -> None:
        self.host, self.connection = host, connection
        self.name = f"Host {host} ({plain_address(connection.getpeername())})"
        self.outbox, self._inbox = bytearray(), Inbox(connection)
        self.beats: list[int] = []  # Of its ranks, as last reported.
        self._asleep_until = self._silent_for = 0.0
        self._fault: OSError | None = None
        connection.setblocking(False)
        # The kernels probe each other, so a cut link shows whether this host is idle, loading or busy.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 1, socket.TCP_KEEPINTVL: 1}
        for option, value in (options | {socket.TCP_USER_TIMEOUT: _LONGEST_SILENCE * 1000}).items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    @property
    def has_slept(self) -> bool:
        return monotonic() < self._asleep_until

    def note_vitals(self, has_slept: bool, beats: list[int]) -> None:
        self._asleep_until, self.beats = monotonic() + _NEWS_LASTS * has_slept, beats
        self._silent_for = 0.0

    def await_vitals(self, elapsed: float) -> None:
        """A frozen server's kernel still answers."""
        self._silent_for += elapsed
        if self._silent_for > _LONGEST_SILENCE + 2:
            raise Unavailable(f"{self.name} has not answered for {_LONGEST_SILENCE} s. Its server may be suspended.")

    def flush(self) -> None:
        try:
            del self.outbox[: self.connection.send(self.outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError as error:  # Reading will find the end, but no longer its cause.
            self._fault = self._fault or error

    def read(self) -> list[Any]:
        try:
            return self._inbox.read()
        except BlockingIOError:
            return []
        except (EOFError, OSError) as error:
            cause = self._fault or error
        if isinstance(cause, EOFError | ConnectionError):
            raise Unavailable(f"{self.name} has gone without a word. It may have been killed; see its log.")
        raise Unavailable(f"{self.name} has not answered for {_LONGEST_SILENCE} s. It is down, or the network is.")

    def leave(self, error: BaseException | None) -> None:
        """Say why this host ends. Only the first call counts."""
        with contextlib.suppress(OSError), self.connection:
            self.connection.settimeout(1)
            farewell = encode("failed", str(error)) if isinstance(error, Exception) else encode("stopped")
            self.connection.sendall(self.outbox + farewell, socket.MSG_NOSIGNAL)


def plain_address(socket_address: Any) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(socket_address[0].partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address
