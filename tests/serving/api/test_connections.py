"""Connections that do nothing time out, and never keep real clients out."""

import asyncio
import contextlib
import json
import socket
import ssl
import sys
import threading

import grpc
import httpx
import pytest

from mtnlg_serve.api.transport.http_connections import HttpConnections
from mtnlg_serve.v1 import service_pb2 as pb
from mtnlg_serve.v1 import service_pb2_grpc
from support.servers import COMMAND, FOREVER, Server, events, make_certificate, wait_until

pytestmark = pytest.mark.slow

HALF_SENT = [b"", b"POST /v1/comp", b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{"]
HTTP2_START = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
IMPATIENT = """
from mtnlg_serve.api.transport import body_limits, http_connections
http_connections.FIRST_REQUEST_SECONDS = http_connections.IDLE_SECONDS = 3
body_limits.BODY_SECONDS = 1
from mtnlg_serve.cli import main
main()
"""


def connect(stack, port, data=b""):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
    return connection


def read_to_end(connection):
    data = b""
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while more := connection.recv(1 << 16):
            data += more
    return data


def grpc_port(server):
    return int(server.grpc_address.rpartition(":")[2])


def answers_a_new_channel(server):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(server.grpc_address, options) as channel:
        request = pb.GenerateRequest(prompt="a", sampling={"max_tokens": 1})
        return service_pb2_grpc.LanguageModelStub(channel).Generate(request, wait_for_ready=True, timeout=10).choices


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_more_idle_connections_than_open_files_keep_nobody_out(few_files, protocol):
    server = few_files
    port, starts = (server.port, HALF_SENT) if protocol == "http" else (grpc_port(server), [b"", HTTP2_START])
    call = server.grpc.GenerateStream(pb.GenerateRequest(prompt="a", sampling=FOREVER))
    next(call)
    with contextlib.ExitStack() as stack, server.stream(prompt="a", **FOREVER) as stream:
        for index in range(550):
            connect(stack, port, starts[index % len(starts)])
        assert httpx.get(f"{server.url}/health", timeout=10, trust_env=False).status_code == 200
        assert answers_a_new_channel(server)
        chunks = events(stream)  # httpx closes the connection when this is dropped.
        assert next(chunks)["choices"]
        wait_until(lambda: server.metrics()["mtnlg_choices_running"] == 2)  # No call has lost its connection.
    call.cancel()
    server.wait_until_empty()
    assert not server.complaints()


def test_a_whole_request_goes_before_the_half_sent_ones_that_came_first():
    async def run(listener):
        started = asyncio.Queue()

        def protocol(connection):
            started.put_nowait(connection.getpeername())
            return asyncio.Protocol()

        connections = HttpConnections(listener, 200, None)
        serving = asyncio.create_task(connections.serve(protocol))
        order = [await started.get() for _ in range(97)]
        serving.cancel()
        await asyncio.wait(connections._starting | {serving})
        for connection in list(connections.open):
            connection.transport.abort()
        await asyncio.sleep(0)
        return order

    with contextlib.ExitStack() as stack, socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        port = listener.getsockname()[1]
        for start in [*HALF_SENT, HTTP2_START] * 24:
            connect(stack, port, start)
        whole = connect(stack, port, HALF_SENT[2] + b'"a": 10}')
        assert asyncio.run(asyncio.wait_for(run(listener), 30)).index(whole.getsockname()) < 16


@pytest.fixture(scope="module")
def few_files(endless):
    with Server(endless.folder, launcher=["sh", "-c", 'ulimit -n 512 && exec "$@"', "sh", *COMMAND]) as running:
        yield running


def test_every_wait_for_a_client_has_an_end(endless, tmp_path):
    cert, key = make_certificate(tmp_path)
    flags, launcher = ["--tls-cert", cert, "--tls-key", key], [sys.executable, "-c", IMPATIENT]
    with Server(endless.folder, *flags, cert=cert, launcher=launcher) as server, contextlib.ExitStack() as stack:

        def secure(data):
            context = ssl.create_default_context(cafile=cert)
            connection = context.wrap_socket(connect(stack, server.port), server_hostname="127.0.0.1")
            stack.enter_context(connection).sendall(data)
            return connection

        body = json.dumps({"prompt": "a", "stream": True, "n": 64, "logprobs": 20, **FOREVER}).encode()
        secure(b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        wait_until(lambda: server.metrics()["mtnlg_choices_running"])
        silent = [connect(stack, port, start) for port in (server.port, grpc_port(server)) for start in (b"", b"\x16")]
        silent += map(secure, HALF_SENT[:2])
        half_body, kept = secure(HALF_SENT[2]), secure(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\nGET /hea")
        assert read_to_end(half_body).startswith(b"HTTP/1.1 408")
        assert read_to_end(kept).startswith(b"HTTP/1.1 200")
        assert not any(b"HTTP" in read_to_end(connection) for connection in silent)

        release = threading.Event()
        stack.callback(release.set)

        def no_message():
            release.wait(60)
            yield from ()

        unsent = server.channel.stream_unary("/mtnlg.v1.LanguageModel/Generate").future(no_message())
        assert unsent.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        wait_until(lambda: not server.metrics()["mtnlg_choices_running"], 120)  # The stream that nobody reads.
        assert not server.complaints()
