"""Runs an HTTP route: authentication, body parsing, server-sent events, errors and client disconnects."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mtnlg_serve.api.transport.auth import AuthConfig
from mtnlg_serve.api.transport.body_limits import MAX_BODY_BYTES, read_object
from mtnlg_serve.api.transport.budget import Share
from mtnlg_serve.api.transport.metrics import Metrics
from mtnlg_serve.api.transport.request_log import ID_HEADER, RequestLog
from mtnlg_serve.api.transport.statuses import escape_surrogates, message_of, status_of
from mtnlg_serve.errors import BadRequest, Cancelled, TimedOut, TooLarge
from mtnlg_serve.frontend.openai.schemas import Json, ReplyModel

_BODY_SECONDS = 60
_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


Reply = BaseModel | Response | None  # None once the handler has streamed its reply.


class ErrorDetail(ReplyModel, extra="forbid"):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str | None


class Error(ReplyModel, extra="forbid"):
    error: ErrorDetail


class TritonError(ReplyModel, extra="forbid"):
    error: str


ErrorBody = Callable[[int, ErrorDetail], BaseModel]  # From the HTTP status and what OpenAI's body would say.


@dataclass(frozen=True)
class Operation:
    """A route, and all that the OpenAPI document says of it."""

    method: str
    path: str
    summary: str
    handler: Callable[[HttpRequest], Awaitable[Reply]]
    request: type[BaseModel] | None = None
    reply: type[BaseModel] | None = None
    event: type[BaseModel] | None = None
    errors: tuple[int, ...] = (503,)  # Statuses besides those implied by an API key, a path parameter or a body.
    public: bool = False  # Whether it needs no API key.
    task: str | None = None  # The document lists the route only if the model supports this task.
    error_body: ErrorBody | None = None  # For a protocol with errors of its own form,
    error: type[BaseModel] | None = None  # which is this.


class HttpRequest:
    """The parsed body and path parameters, and a way to stream the reply."""

    def __init__(self, scope: Scope, body: Json, send: Send) -> None:
        self._scope, self.body, self._send = scope, body, send
        self.path: Mapping[str, str] = scope["path_params"]

    async def stream(
        self,
        batches: AsyncIterator[Sequence[BaseModel]],
        ending: bytes = b"",
        named: bool = False,
        error_event: ErrorBody | None = None,
    ) -> None:
        """With `named`, each event is named by its `type`. `error_event` replaces the route's error body."""
        send, encode = self._send, _named_event if named else _event
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        try:
            async for batch in batches:
                await send({"type": "http.response.body", "body": b"".join(map(encode, batch)), "more_body": True})
        except Exception as error:
            ending = encode(_error_body(self._scope, error, error_event)) + ending
        await send({"type": "http.response.body", "body": ending})


class Endpoint:
    def __init__(self, operation: Operation, auth: AuthConfig) -> None:
        self._operation, self._auth = operation, auth

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Share():
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply: Reply
        scope["error_body"] = self._operation.error_body
        try:
            headers = Headers(scope=scope)
            if not self._operation.public:
                self._auth.check(headers)
            if self._operation.method == "GET":
                reply = await self._operation.handler(HttpRequest(scope, {}, send))
            else:
                request = HttpRequest(scope, read_object(await _read_body(headers, receive)), send)
                reply = await _cancel_on_disconnect(self._operation.handler(request), receive)
        except Exception as error:
            reply = error_response(scope, error)
        if reply is not None:
            await (reply if isinstance(reply, Response) else _json_response(reply))(scope, receive, send)


class RequestLogMiddleware:
    """Middleware that gives each request an id, and counts and logs it."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        log = scope["log"] = RequestLog(self._metrics, "http", Headers(scope=scope).get(ID_HEADER))

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                scope["status"] = message["status"]
                message["headers"] = [*message["headers"], (ID_HEADER.encode(), log.id.encode())]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            route, status = getattr(scope.get("route"), "path_format", "other"), scope.get("status", 500)
            log.end(route, str(status), is_probe=scope["method"] != "POST" and status in (200, 304, 503))


def error_response(scope: Scope, error: Exception, headers: Mapping[str, str] | None = None) -> Response:
    status = status_of(error).http
    return _json_response(_error_body(scope, error), status, headers or _ERROR_HEADERS.get(status))


def _error_body(scope: Scope, error: Exception, form: ErrorBody | None = None) -> BaseModel:
    """Also records the status, so that a stream that began with 200 is logged as failed."""
    status, _, code = status_of(error)
    scope["status"] = status
    scope["log"].report(error)
    if scope["path"].startswith("/v2"):
        return TritonError(error=message_of(error))
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    field = error.field if isinstance(error, BadRequest) else None
    param = field and escape_surrogates(field[:100])
    detail = ErrorDetail(message=message_of(error), type=kind, param=param, code=code)
    form = form or scope.get("error_body")
    return form(status, detail) if form else Error(error=detail)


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


async def _cancel_on_disconnect(work: Awaitable[Reply], receive: Receive) -> Reply:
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


def _event(content: BaseModel) -> bytes:
    return b"data: %b\n\n" % _serialize(content)


def _named_event(content: BaseModel) -> bytes:
    return b"event: %b\n%b" % (getattr(content, "type", "error").encode(), _event(content))


def _json_response(content: BaseModel, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_serialize(content), status, headers, "application/json")


def _serialize(content: BaseModel) -> bytes:
    # ASCII only: some clients would end an event at a raw U+2028 in the model's output.
    return content.__pydantic_serializer__.to_json(content, exclude_unset=True, ensure_ascii=True)
