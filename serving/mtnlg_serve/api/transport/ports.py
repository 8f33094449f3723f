"""Binds the server's ports before the model loads, so that a busy port fails at once."""

from __future__ import annotations

import errno
import resource
import socket

from mtnlg.errors import MtnlgError

_MAX_CONNECTIONS = 2048
_DEFER_SECONDS = 3
_OTHER_FILES = 128  # For the workers, the log, the sandbox of grammars and the like.


def connection_limit(choices: int) -> int:
    """For each of the two ports. It raises the soft limit on open files as far as they need."""
    wanted = max(_MAX_CONNECTIONS, choices + 256)
    needed = 2 * wanted + _OTHER_FILES
    soft, hard = (needed if x == resource.RLIM_INFINITY else x for x in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < (allowed := min(needed, hard)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return max((allowed - _OTHER_FILES) // 2, 8)


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError) as error:
        raise MtnlgError(f"--host {host!r} is not an address ({error}). Use 127.0.0.1, or 0.0.0.0 for all.") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(2 * _MAX_CONNECTIONS)
        defer_accept(listener)
    except OSError as error:
        listener.close()
        fix = "Give --host an address of this machine" if error.errno == errno.EADDRNOTAVAIL else f"Use another {flag}"
        raise MtnlgError(f"Cannot listen on {host} port {port}: {error.strerror}. {fix}.") from None
    return listener


def defer_accept(listener: socket.socket) -> None:
    """The kernel keeps a connection until its first bytes come, so for a while a silent one costs no file or time."""
    if option := getattr(socket, "TCP_DEFER_ACCEPT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, _DEFER_SECONDS)


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{host}:{port}"
