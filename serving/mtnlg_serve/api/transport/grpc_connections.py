"""Bounds what gRPC's C core holds for clients: idle connections, and messages that are still arriving."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import os
import socket
import struct
from collections.abc import Iterator
from typing import Any

import grpc

from mtnlg_serve.api.transport.body_limits import BODY_SECONDS, MAX_BODY_BYTES
from mtnlg_serve.api.transport.budget import BODIES, Call, current_call
from mtnlg_serve.api.transport.heap import resident_bytes
from mtnlg_serve.api.transport.http_connections import FIRST_REQUEST_SECONDS
from mtnlg_serve.api.transport.ports import defer_accept
from mtnlg_serve.errors import Overloaded, TimedOut

_IDLE_SECONDS = 300  # A channel then connects again by itself.
_SWEEP_SECONDS = 0.1
_WATCH_SECONDS = 0.01
# A small message arrives with its call. Looks are counted, not seconds, as a busy event loop delays both alike.
_SLOW_LOOKS = 5
_LAST_RECEIVED = struct.Struct("52xI")  # Milliseconds, in Linux's tcp_info.


class GrpcConnections:
    def __init__(self, port: int, limit: int) -> None:
        self._port, self.limit = port, limit
        self._calls: dict[Call, str] = {}  # With the client's port, which tells connections apart well enough.
        self._arriving: dict[asyncio.Timeout, int] = {}  # The look at which each began, the earliest first.
        self._looks = 0
        self._watching = False

    @property
    def options(self) -> list[tuple[str, int]]:
        return [
            ("grpc.max_receive_message_length", MAX_BODY_BYTES),
            ("grpc.max_allowed_incoming_connections", self.limit),
            ("grpc.max_concurrent_streams", self.limit),
            ("grpc.server_handshake_timeout_ms", FIRST_REQUEST_SECONDS * 1000),
            ("grpc.max_connection_idle_ms", _IDLE_SECONDS * 1000),
            ("grpc.keepalive_time_ms", _IDLE_SECONDS * 1000),
        ]

    @contextlib.contextmanager
    def in_use(self, context: grpc.aio.ServicerContext) -> Iterator[None]:
        """Keeps the call's connection from being evicted, unless it is a session with no request open."""
        call = current_call()
        self._calls[call] = context.peer().rpartition(":")[2]
        try:
            yield
        finally:
            del self._calls[call]

    async def read(self, context: grpc.aio.ServicerContext) -> Any:
        """The one message of a call, or `grpc.aio.EOF`."""
        try:
            async with asyncio.timeout(BODY_SECONDS) as limit:
                self._arriving[limit] = self._looks
                if not self._watching and len(self._arriving) * MAX_BODY_BYTES > BODIES.limit:
                    self._watch_memory(resident_bytes())
                return await context.read()
        except TimeoutError:
            if limit in self._arriving:
                raise TimedOut(f"The message did not arrive within {BODY_SECONDS} s.") from None
            raise Overloaded("Too many large messages are arriving at once. Try again soon.") from None
        finally:
            self._arriving.pop(limit, None)

    def _watch_memory(self, before: int) -> None:
        """gRPC tells a message's size only once all of it is in memory, so the memory itself is watched."""
        latest = list(self._arriving.items())[BODIES.limit // MAX_BODY_BYTES :]
        self._watching, self._looks = bool(latest), self._looks + 1
        if latest:
            if resident_bytes() - before > BODIES.limit // 2:
                for limit, began in latest:
                    if self._looks - began > _SLOW_LOOKS and not limit.expired():
                        limit.reschedule(0)
                        del self._arriving[limit]
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch_memory, before)

    async def keep_room(self) -> None:
        """At its limit gRPC refuses newcomers, so near it, this closes the connections that have been idle longest."""
        for descriptor in _descriptors():  # gRPC does not give out its listener.
            with contextlib.suppress(OSError), self._connection(descriptor) as found:
                if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    defer_accept(found)
        target, is_flooded = self.limit * 3 // 4, False
        while True:
            await asyncio.sleep(_WATCH_SECONDS if is_flooded else _SWEEP_SECONDS)
            with contextlib.suppress(OSError):  # Out of files for now.
                is_flooded = len(_descriptors()) > target and await asyncio.to_thread(self._evict, target)

    def _evict(self, target: int) -> bool:
        """Whether it has closed any."""
        found = []
        for descriptor in _descriptors():
            with contextlib.suppress(OSError), self._connection(descriptor) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_RECEIVED.size)
                found.append((_LAST_RECEIVED.unpack(info)[0], descriptor, connection.getpeername()))
        busy = {port for call, port in self._calls.copy().items() if call.size or not call.is_session}
        idle = [each for each in found if str(each[2][1]) not in busy]
        oldest = heapq.nlargest(len(found) - target, idle)
        for _, descriptor, peer in oldest:
            with contextlib.suppress(OSError), self._connection(descriptor) as connection:
                if connection.getpeername() == peer:
                    connection.shutdown(socket.SHUT_RDWR)
        return bool(oldest)

    @contextlib.contextmanager
    def _connection(self, descriptor: int) -> Iterator[socket.socket]:
        """Raises OSError unless it is a socket of gRPC's port. It uses a copy, as gRPC may close its own."""
        copy = os.dup(descriptor)
        try:
            connection = socket.socket(fileno=copy)
        except OSError:
            os.close(copy)
            raise
        with connection:
            if connection.family not in (socket.AF_INET, socket.AF_INET6) or connection.getsockname()[1] != self._port:
                raise OSError("another socket")
            yield connection


def _descriptors() -> list[int]:
    return list(map(int, os.listdir("/proc/self/fd")))  # noqa: PTH208
