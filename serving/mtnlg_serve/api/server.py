"""Runs the HTTP and gRPC servers until a signal arrives or a worker fails, and then drains them."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import signal
import socket
from collections.abc import Iterator
from typing import Any

import grpc
import uvicorn

from mtnlg.errors import MtnlgError
from mtnlg.utils.cli import printable
from mtnlg_serve.api.async_engine import AsyncEngine
from mtnlg_serve.api.grpc_server import build_server
from mtnlg_serve.api.http_routes import build_app
from mtnlg_serve.api.transport.auth import AuthConfig
from mtnlg_serve.api.transport.ports import address_of

_DRAIN_SECONDS = 10.0
_FLUSH_SECONDS = 1  # For the last replies to be sent.
_KEEP_ALIVE_SECONDS = 75  # Longer than clients and proxies keep theirs, or a request could meet a closing connection.
_log = logging.getLogger(__name__)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` handles them, for both protocols.

    def abort_connections(self) -> None:
        """For clients that have stopped reading, or that do not answer TLS's close_notify."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def serve(
    engine: AsyncEngine, auth: AuthConfig, http_listener: socket.socket, grpc_listener: socket.socket
) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    http_address, grpc_address = address_of(http_listener), address_of(grpc_listener)
    if not (auth.has_key or ipaddress.ip_address(http_listener.getsockname()[0]).is_loopback):
        _log.warning("Anyone who can reach %s can use this server. Set --api-key.", http_address)
    grpc_server, tls = build_server(engine, auth), auth.tls
    grpc_listener.close()  # It only reserved the port; gRPC opens its own socket.
    try:
        if tls:
            credentials = grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.cert.read_bytes())])
            grpc_server.add_secure_port(grpc_address, credentials)
        else:
            grpc_server.add_insecure_port(grpc_address)
    except RuntimeError:
        raise MtnlgError(f"Cannot listen on {grpc_address}. Use another --grpc-port.") from None
    await grpc_server.start()
    config = uvicorn.Config(
        build_app(engine, auth),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ssl_certfile=tls.cert if tls else None,
        ssl_keyfile=tls.key if tls else None,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=3 * _FLUSH_SECONDS,
    )
    http_server = _HttpServer(config)
    http_task = asyncio.create_task(http_server.serve([http_listener]))
    signalled = asyncio.create_task(signals.get())
    stop_conditions: list[asyncio.Future[Any]] = [signalled, engine.failure, http_task]
    try:
        await asyncio.wait([engine.ready, *stop_conditions], return_when=asyncio.FIRST_COMPLETED)
        if engine.ready.done():
            ready = engine.ready.result()
            for warning in filter(None, (ready.warning, engine.warning)):
                _log.warning(warning)
            secure = "s" if tls else ""
            where = f"http{secure}://{http_address} and grpc{secure}://{grpc_address}"
            commit = f", from commit {engine.commit}" if engine.commit else ""
            print(printable(f"Serving {engine.name} at {where} with {ready.description}{commit}"), flush=True)
            await asyncio.wait(stop_conditions, return_when=asyncio.FIRST_COMPLETED)
        if not signalled.done() and engine.failure.done():
            raise engine.failure.result()
        engine.refuse_new_calls("The server is stopping.")
        deadline = asyncio.get_running_loop().time() + _DRAIN_SECONDS
        while engine.busy and signals.empty() and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.02)
        if engine.failure.done():
            raise engine.failure.result()
    finally:
        engine.close()
        http_server.should_exit = True
        asyncio.get_running_loop().call_later(_FLUSH_SECONDS, http_server.abort_connections)
        await asyncio.gather(http_task, grpc_server.stop(_FLUSH_SECONDS))
