"""Sends encoded requests on a connection of their own, and reads the replies as a patient or a rude client does."""

from __future__ import annotations

import socket
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

import grpc

from soaking.server import CHANNEL_OPTIONS

SUCCESS = ("200", "OK")
LEFT, CUT_OFF = "left", "cut off"
_HALF_SENT = [b"", b"POST /v1/tokenize HTTP/1.1\r\nho", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"]


class Manner(NamedTuple):
    patience: float = 2  # Seconds until the client leaves.
    pause: float = 0  # Seconds before it starts to read.
    to_the_end: bool = True  # Otherwise it leaves at the first bytes of the reply.


def send_http(address: str, method: str, path: str, body: bytes, manner: Manner, request_id: str) -> str:
    """The status, as `send_grpc`."""
    deadline = time.monotonic() + manner.patience
    headers = {"content-type": "application/json", "x-request-id": request_id}
    with closing(HTTPConnection(address, timeout=manner.patience)) as connection:
        try:
            with suppress(ConnectionError):  # The server may refuse a body before it has all of it.
                connection.request(method, path, body or None, headers)
            time.sleep(manner.pause)
            response = connection.getresponse()
            while response.read1(1 << 20) and manner.to_the_end:
                if time.monotonic() > deadline:
                    return LEFT
            return str(response.status)
        except TimeoutError:
            return LEFT
        except (OSError, HTTPException):
            return CUT_OFF


def send_grpc(address: str, method: str, body: bytes, manner: Manner, request_id: str) -> str:
    """On the wire, every kind of method is a stream both ways."""
    with grpc.insecure_channel(address, [*CHANNEL_OPTIONS, ("grpc.max_receive_message_length", -1)]) as channel:
        call = channel.stream_stream(method)(iter([body]), manner.patience, [("x-request-id", request_id)])
        time.sleep(manner.pause)
        try:
            for _ in call:
                if not manner.to_the_end:
                    break
        except grpc.RpcError as error:
            return LEFT if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED else error.code().name
        return "OK"


def hold_connections(address: str, count: int, seconds: float) -> str:
    """Some are silent, and the others stop in the middle of a request."""
    host, _, port = address.rpartition(":")
    half_body = f"POST /v1/tokenize HTTP/1.1\r\nhost: {address}\r\ncontent-type: application/json\r\n"
    openings = [*_HALF_SENT, f"{half_body}content-length: 99\r\n\r\n{{".encode()]
    with ExitStack() as held:
        deadline = time.monotonic() + 2 * seconds
        for number in range(count):
            if time.monotonic() > deadline:
                break
            with suppress(OSError):  # The server may turn it away.
                connection = held.enter_context(socket.create_connection((host, int(port)), timeout=1))
                connection.sendall(openings[number % len(openings)])
        time.sleep(seconds)
    return LEFT
