"""Accepts HTTP connections, and closes those whose client keeps the server waiting."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import math
import re
import socket
import ssl
from asyncio.sslproto import SSLProtocol
from collections.abc import Callable
from itertools import islice
from time import monotonic

FIRST_REQUEST_SECONDS = 15  # For the TLS handshake and the first headers.
IDLE_SECONDS = 75  # Longer than clients and proxies keep theirs, or a request could meet a closing connection.

_GRACE_SECONDS = 0.1  # Before a connection can lose its place to a new one.
_BURST = 16  # Connections that are accepted, or evicted, in one turn of the event loop.
_READ_BYTES = 32 << 10  # The HTTP parser is slow on tiny chunks, and each TLS connection has a buffer of this size.
_SPARE = 32  # Connections that calls to the model leave to health checks and refusals.
_PEEK_BYTES = 8 << 10
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d{1,12})", re.IGNORECASE)


class Connection(socket.socket):
    """asyncio's transport owns the socket, and tells it by `close` when the connection is over."""

    def __init__(self, accepted: socket.socket, owner: HttpConnections) -> None:
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self.owner = owner
        self.waiting_since = monotonic()  # For the client to send or to read. It is infinite while the server works.
        self.patience = FIRST_REQUEST_SECONDS
        self.transport: asyncio.WriteTransport | None = None

    def recv(self, size: int, flags: int = 0) -> bytes:
        return super().recv(min(size, _READ_BYTES), flags)

    def close(self) -> None:
        self.owner.open.discard(self)
        self.transport = None
        super().close()

    def has_request(self) -> bool:
        """Whether a whole request, or much of a long one, waits to be read."""
        try:
            data = self.recv(_PEEK_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError:
            return False
        head, end, body = data.partition(b"\r\n\r\n")
        length = int(found[1]) if (found := _LENGTH.search(head)) else 0
        return len(data) == _PEEK_BYTES or (bool(end) and b" HTTP/1." in head and len(body) >= length)

    def try_write_chunk(self, data: bytes) -> bool:
        """Adds to a chunked body, unless the client is behind. Through ASGI and h11, an event costs a third more."""
        if not self.transport or self.transport.is_closing() or self.transport.get_write_buffer_size():
            return False
        if data:
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def wait_for_client(self) -> None:
        self.waiting_since, self.patience = monotonic(), IDLE_SECONDS

    def work(self) -> None:
        self.waiting_since = math.inf

    def evict(self) -> None:
        self.work()
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)


class HttpConnections:
    """At the limit, a new connection takes the place of the one that has been waited for longest."""

    def __init__(self, listener: socket.socket, limit: int, tls: ssl.SSLContext | None) -> None:
        self._listener, self._limit, self._tls = listener, limit, tls
        self.open: set[Connection] = set()
        self.calls, self.max_calls = 0, limit - min(_SPARE, limit // 2)
        # Starting a connection costs ten times as much as accepting it, so those with no request yet take turns.
        self._unstarted: dict[Connection, None] = {}
        self._protocol: Callable[[Connection], asyncio.Protocol]
        self._starting: set[asyncio.Task[None]] = set()
        SSLProtocol.max_size = _READ_BYTES

    async def serve(self, protocol: Callable[[Connection], asyncio.Protocol]) -> None:
        """Runs until it is cancelled."""
        self._listener.setblocking(False)
        self._protocol = protocol
        sweeper = asyncio.create_task(self._time_out())
        try:
            while True:
                for _ in range(_BURST):
                    if connection := await self._accept():
                        self._admit(connection)
                await asyncio.sleep(0)
        finally:
            sweeper.cancel()
            self._listener.close()
            while self._unstarted:
                self._unstarted.popitem()[0].close()

    def evict_all(self) -> None:
        for connection in self.open:
            connection.evict()

    async def _accept(self) -> Connection | None:
        try:
            accepted, _ = await asyncio.get_running_loop().sock_accept(self._listener)
        except OSError:  # The client has already left, or the host is out of files or memory for now.
            await asyncio.sleep(0.01)
            return None
        connection = Connection(accepted, self)
        while len(self.open) >= self._limit:
            for other in heapq.nsmallest(_BURST, self.open, key=lambda each: each.waiting_since):
                if monotonic() - other.waiting_since > _GRACE_SECONDS:
                    self._make_way(other)
            await asyncio.sleep(0.002)
        self.open.add(connection)
        return connection

    def _admit(self, connection: Connection) -> None:
        if self._tls or connection.has_request():
            self._start(connection)
            return
        if not self._unstarted:
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._unstarted[connection] = None

    def _take_turn(self) -> None:
        for connection in list(islice(self._unstarted, _BURST)):
            del self._unstarted[connection]
            self._start(connection)
            if not connection.has_request():
                break
        if self._unstarted:
            asyncio.get_running_loop().call_soon(self._take_turn)

    def _make_way(self, connection: Connection) -> None:
        if connection not in self._unstarted:
            connection.evict()
            return
        del self._unstarted[connection]
        if connection.has_request():  # It has come meanwhile.
            connection.wait_for_client()
            self._start(connection)
        else:
            connection.close()

    def _start(self, connection: Connection) -> None:
        task = asyncio.create_task(self._connect(connection))
        self._starting.add(task)
        task.add_done_callback(self._starting.discard)

    async def _connect(self, connection: Connection) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):  # The TLS handshake has failed, and asyncio has closed the socket.
            connection.transport, _ = await loop.connect_accepted_socket(
                lambda: self._protocol(connection), connection, ssl=self._tls
            )

    async def _time_out(self) -> None:
        while True:
            await asyncio.sleep(1)
            now = monotonic()
            for connection in self.open:
                if now - connection.waiting_since > connection.patience:
                    connection.evict()
