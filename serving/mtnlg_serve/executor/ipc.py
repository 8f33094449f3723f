"""Messages between the front end and a worker: one line of JSON each, over a socket pair."""

from __future__ import annotations

import json
import socket
from typing import Any

PROGRESS_INTERVAL = 0.25  # Seconds between a busy worker's reports while it has no output to send.
_READ_BYTES = 1 << 16


def encode(*message: Any) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class MessageReader:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._partial = bytearray()

    @property
    def is_within_long_message(self) -> bool:
        return len(self._partial) > _READ_BYTES

    def read(self) -> list[Any]:
        """The messages that one read completes. Raises EOFError once the other side has gone."""
        try:
            data = self._connection.recv(_READ_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._partial += data
        if b"\n" not in data:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        return [json.loads(line) for line in lines]
