"""Binds the server's ports before the model loads, so that a busy port fails at once."""

from __future__ import annotations

import errno
import socket

from mtnlg.errors import MtnlgError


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
        listener.listen(1024)
    except OSError as error:
        listener.close()
        fix = "Give --host an address of this machine" if error.errno == errno.EADDRNOTAVAIL else f"Use another {flag}"
        raise MtnlgError(f"Cannot listen on {host} port {port}: {error.strerror}. {fix}.") from None
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{host}:{port}"
