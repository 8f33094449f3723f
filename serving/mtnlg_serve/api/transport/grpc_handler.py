"""Runs a gRPC method: authentication, message parsing, status, request id and client disconnects."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from mtnlg_serve.api.transport.auth import AuthConfig
from mtnlg_serve.api.transport.budget import Share
from mtnlg_serve.api.transport.metrics import Metrics
from mtnlg_serve.api.transport.request_log import ID_HEADER, RequestLog
from mtnlg_serve.api.transport.statuses import message_of, status_of
from mtnlg_serve.errors import BadRequest

Write = Callable[[Message], Awaitable[None]]

_HANDLERS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def service_handler(
    descriptor: ServiceDescriptor,
    servicer: object,
    auth: AuthConfig,
    metrics: Metrics,
    public_methods: Container[str] = (),
    name: str | None = None,
) -> grpc.GenericRpcHandler:
    """A servicer's method takes the request, and returns the response. A streaming one also takes a `Write`."""
    name, handlers = name or descriptor.full_name, {}
    for method in descriptor.methods:
        if not hasattr(servicer, method.name):  # A library's newer release has added it. gRPC answers UNIMPLEMENTED.
            continue
        guard = None if method.name in public_methods else auth
        runner = _Method(name, method, getattr(servicer, method.name), guard, metrics)
        handlers[method.name] = _HANDLERS[method.client_streaming, method.server_streaming](runner.run)
    return grpc.method_handlers_generic_handler(name, handlers)


class _Method:
    def __init__(
        self, service: str, method: MethodDescriptor, body: Callable, auth: AuthConfig | None, metrics: Metrics
    ) -> None:
        self._route, self._body, self._auth, self._metrics = f"/{service}/{method.name}", body, auth, metrics
        self._request_type, self._streams = GetMessageClass(method.input_type), method.server_streaming

    async def run(self, given: bytes | AsyncIterator[bytes], context: grpc.aio.ServicerContext) -> bytes | None:
        async def write(message: Message) -> None:
            # It fails only when the call is over, and gRPC is then about to cancel this task.
            with contextlib.suppress(grpc.aio.BaseError):
                await context.write(message.SerializeToString())

        metadata: dict[str, Any] = dict(tuple(context.invocation_metadata() or ()))
        log, status = RequestLog(self._metrics, "grpc", metadata.get(ID_HEADER)), "CANCELLED"
        context.set_trailing_metadata(((ID_HEADER, log.id),))
        try:
            if self._auth:
                self._auth.check(metadata)
            with Share():
                request = self._parse(given) if isinstance(given, bytes) else (self._parse(x) async for x in given)
                reply = await (self._body(request, write) if self._streams else self._body(request))
            status = "OK"
            return None if self._streams else reply.SerializeToString()
        except Exception as error:
            log.report(error)
            status = status_of(error).grpc
            context.set_code(grpc.StatusCode[status])
            context.set_details(message_of(error))
            return None
        finally:
            # The client's deadline expires slightly before the server's copy of it.
            if status == "CANCELLED" and (left := context.time_remaining()) is not None and left < 0.05:
                status = "DEADLINE_EXCEEDED"
            log.end(self._route, status, is_probe=self._auth is None)

    def _parse(self, data: bytes) -> Message:
        name = self._request_type.DESCRIPTOR.name
        try:
            request = self._request_type.FromString(data)
        except DecodeError:
            raise BadRequest(f"The message is not a valid {name}.") from None
        size = request.ByteSize()
        request.DiscardUnknownFields()
        if request.ByteSize() != size:
            raise BadRequest(f"The {name} has a field that this server does not know. Use stubs of its version.")
        return request
