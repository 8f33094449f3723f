"""The connection between the first host's supervisor and another's. It carries lines of JSON, as a worker's does."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from time import monotonic
from typing import Any

from mtnlg_serve.errors import Unavailable
from mtnlg_serve.executor.ipc import MessageReader, encode

_PEER_TIMEOUT = 10  # Seconds for which the other host's kernel may fail to answer ours.
_REPORT_LIFETIME = 2.5  # Seconds for which a heartbeat's report of sleep holds.


class Peer:
    """Another host."""

    def __init__(self, host: int, connection: socket.socket) -> None:
        self.host, self.connection = host, connection
        self.name = f"Host {host} ({plain_address(connection.getpeername())})"
        self.outbox, self._reader = bytearray(), MessageReader(connection)
        self.beats: list[int] = []  # Its ranks' heartbeat counts, as last reported.
        self._asleep_until = self._silent_for = 0.0
        self._error: OSError | None = None
        connection.setblocking(False)
        # With TCP keepalive, a cut link shows whether this host is idle, loading or busy.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 1, socket.TCP_KEEPINTVL: 1}
        for option, value in (options | {socket.TCP_USER_TIMEOUT: _PEER_TIMEOUT * 1000}).items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    @property
    def has_slept(self) -> bool:
        return monotonic() < self._asleep_until

    def record_heartbeat(self, has_slept: bool, beats: list[int]) -> None:
        self._asleep_until, self.beats = monotonic() + _REPORT_LIFETIME * has_slept, beats
        self._silent_for = 0.0

    def check_heartbeat(self, elapsed: float) -> None:
        """Raise if heartbeats have stopped. Keepalive would not notice: a frozen server's kernel still answers."""
        self._silent_for += elapsed
        if self._silent_for > _PEER_TIMEOUT + 2:
            raise Unavailable(f"{self.name} has not answered for {_PEER_TIMEOUT} s. Its server may be suspended.")

    def flush(self) -> None:
        try:
            del self.outbox[: self.connection.send(self.outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError as error:  # Reading will find the end, but no longer its cause.
            self._error = self._error or error

    def read(self) -> list[Any]:
        try:
            return self._reader.read()
        except BlockingIOError:
            return []
        except (EOFError, OSError) as error:
            cause = self._error or error
        if isinstance(cause, EOFError | ConnectionError):
            raise Unavailable(f"{self.name} has gone without a word. It may have been killed; see its log.")
        raise Unavailable(f"{self.name} has not answered for {_PEER_TIMEOUT} s. It is down, or the network is.")

    def leave(self, error: BaseException | None) -> None:
        """Tell it why this host stops, and close the connection. Only the first call counts."""
        with contextlib.suppress(OSError), self.connection:
            self.connection.settimeout(1)
            last_message = encode("failed", str(error)) if isinstance(error, Exception) else encode("stopped")
            self.connection.sendall(self.outbox + last_message, socket.MSG_NOSIGNAL)


def plain_address(socket_address: Any) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(socket_address[0].partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address
