"""How an HTTP route is run: its key, body, stream, errors and lost client."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.transport.auth import Access
from mtnlg_serve.api.transport.body_limits import MAX_BODY_BYTES, read_object, to_json
from mtnlg_serve.api.transport.metrics import Metrics
from mtnlg_serve.api.transport.request_log import ID_HEADER, RequestLog
from mtnlg_serve.api.transport.statuses import message_of, status_of
from mtnlg_serve.errors import BadRequest, Cancelled, TimedOut, TooLarge

Json = dict[str, Any]

_BODY_SECONDS = 60
_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


@dataclass(frozen=True)
class Operation:
    """A route, and all that the OpenAPI document says of it."""

    method: str
    path: str
    summary: str
    handler: Callable[[Incoming], Awaitable[Json | Response | None]]  # None once it has streamed.
    request: str | None = None  # The names of schemas.
    reply: str | None = None
    event: str | None = None
    errors: tuple[int, ...] = (503,)  # Besides those that come with a key, a name in the path or a body.
    open: bool = False  # Whether it needs no key.
    task: str | None = None  # What the model must be able to serve, for the document to list it.


class Incoming:
    """One request, as its handler sees it."""

    def __init__(self, scope: Scope, body: Json, send: Send) -> None:
        self._scope, self.body, self._send = scope, body, send
        self.path: Mapping[str, str] = scope["path_params"]

    async def stream(self, batches: AsyncIterator[list[Json]], ending: bytes = b"") -> None:
        send = self._send
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        try:
            async for batch in batches:
                await send({"type": "http.response.body", "body": b"".join(map(_event, batch)), "more_body": True})
        except Exception as error:
            ending = _event(_error_body(self._scope, error)) + ending
        await send({"type": "http.response.body", "body": ending})


class Endpoint:
    def __init__(self, operation: Operation, access: Access) -> None:
        self._operation, self._access = operation, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply: Json | Response | None
        try:
            headers = Headers(scope=scope)
            if not self._operation.open:
                self._access.check(headers.get("authorization"))
            if self._operation.method == "GET":
                reply = await self._operation.handler(Incoming(scope, {}, send))
            else:
                incoming = Incoming(scope, read_object(await _read_body(headers, receive)), send)
                reply = await _unless_client_leaves(self._operation.handler(incoming), receive)
        except Exception as error:
            reply = error_response(scope, error)
        if reply is not None:
            await (reply if isinstance(reply, Response) else _json(reply))(scope, receive, send)


class Recorder:
    """Middleware that gives each request an id, and counts and logs it."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope["visit"] = RequestLog(self._metrics, "http", Headers(scope=scope).get(ID_HEADER))

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                scope["status"] = message["status"]
                message["headers"] = [*message["headers"], (ID_HEADER.encode(), visit.id.encode())]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            route, status = getattr(scope.get("route"), "path_format", "other"), scope.get("status", 500)
            visit.end(route, str(status), routine=scope["method"] != "POST" and status in (200, 304, 503))


def error_response(scope: Scope, error: Exception, headers: Mapping[str, str] | None = None) -> Response:
    status = status_of(error).http
    return _json(_error_body(scope, error), status, headers or _ERROR_HEADERS.get(status))


def _error_body(scope: Scope, error: Exception) -> Json:
    """Also notes the failure for the log, where a stream that began with 200 gets its true status."""
    status, _, code = status_of(error)
    scope["status"] = status
    if not isinstance(error, MtnlgError):
        scope["visit"].report(error)
    if scope["path"].startswith("/v2"):
        return {"error": message_of(error)}
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    field = error.field if isinstance(error, BadRequest) else None
    return {"error": {"message": message_of(error), "type": kind, "param": field and field[:100], "code": code}}


async def _read_body(headers: Headers, receive: Receive) -> bytearray:
    body, more = bytearray(), True
    declared = int(headers.get("content-length", 0))
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while more and max(declared, len(body)) <= MAX_BODY_BYTES:
                if (message := await receive())["type"] == "http.disconnect":
                    raise Cancelled("The client has gone.")
                body += message.get("body", b"")
                more = message.get("more_body", False)
    except TimeoutError:
        raise TimedOut(f"The body did not arrive within {_BODY_SECONDS} s.") from None
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise TooLarge(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send fewer or shorter prompts.")
    return body


async def _unless_client_leaves(work: Awaitable[Json | Response | None], receive: Receive) -> Json | Response | None:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            watcher = asyncio.create_task(watch())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if not limit.expired():
            raise
        raise Cancelled("The client has gone.") from None


def _event(content: Json) -> bytes:
    return f"data: {to_json(content)}\n\n".encode()


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")
