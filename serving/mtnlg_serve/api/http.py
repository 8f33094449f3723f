"""The HTTP routes."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Mapping
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.completions import Completion, Json
from mtnlg_serve.api.service import Call, Service
from mtnlg_serve.errors import BadRequest, Overloaded, Unavailable, UnknownModel

MAX_BODY_BYTES = 16 << 20

_STATUSES: list[tuple[type[Exception], int, str | None]] = [
    (UnknownModel, 404, "model_not_found"),
    (BadRequest, 400, None),
    (Overloaded, 429, "queue_full"),
    (Unavailable, 503, "unavailable"),
    (Exception, 500, None),
]
_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
# ASCII only: some clients would end an event at a raw U+2028 in the model's output.
_encode = json.JSONEncoder(separators=(",", ":")).encode


def build_app(service: Service) -> Starlette:
    started = int(time.time())

    async def health(request: Request) -> Response:
        service.intake()
        return _json({"status": "ok"})

    async def models(request: Request) -> Response:
        name, context = request.path_params.get("name"), service.intake().context
        service.check_model(name)
        card = {"id": service.name, "object": "model", "created": started, "owned_by": "mtnlg"}
        card["max_model_len"] = context
        return _json(card if name else {"object": "list", "data": [card]})

    async def completions(request: Request) -> Response:
        completion = Completion(await _read_object(request), service.name, service.spellings)
        service.check_model(completion.model)
        call = await service.generate(completion.prompts, completion.sampling, completion.stream)
        return _CallResponse(call, completion)

    routes = [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/v1/completions", completions, methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys([MtnlgError, HTTPException, Exception], _refuse))


class _CallResponse(Response):
    """Sends a call's reply, plain or streamed, and cancels the call as soon as the client leaves."""

    def __init__(self, call: Call, completion: Completion) -> None:
        super().__init__()
        self._call, self._completion = call, completion

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = self._call

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            call.fail(Unavailable("The client has gone."))

        watcher = asyncio.create_task(watch())
        try:
            with call:
                if self._completion.stream:
                    await self._stream(send)
                else:
                    await (await self._plain())(scope, receive, send)
        finally:
            watcher.cancel()

    async def _plain(self) -> Response:
        try:
            pieces = await self._call.result()
        except MtnlgError as error:
            return _json(*_error(error))
        return _json(self._completion.reply(pieces, (self._call.prompt_tokens, self._call.completion_tokens)))

    async def _stream(self, send: Send) -> None:
        call, completion = self._call, self._completion
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        try:
            async for pieces in call.stream():
                events = b"".join([_event(completion.reply([piece])) for piece in pieces])
                await send({"type": "http.response.body", "body": events, "more_body": True})
            usage = completion.reply([], (call.prompt_tokens, call.completion_tokens))
            ending = _event(usage) if completion.streams_usage else b""
        except MtnlgError as error:
            ending = _event(_error(error)[0])
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


async def _read_object(request: Request) -> Json:
    too_large = HTTPException(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send fewer or shorter prompts")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        content = json.loads(body)
    except ClientDisconnect:
        raise BadRequest("The body is cut short.") from None
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body is not valid JSON ({error}).") from None
    if not isinstance(content, dict):
        raise BadRequest("The body must be a JSON object.")
    return content


def _event(content: Json) -> bytes:
    return f"data: {_encode(content)}\n\n".encode()


def _json(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def _error(error: Exception) -> tuple[Json, int, Mapping[str, str] | None]:
    """OpenAI's error body, with its status and headers."""
    if isinstance(error, HTTPException):
        status, code, message, headers = error.status_code, None, f"{error.detail}.", error.headers
    else:
        status, code = next((status, code) for kind, status, code in _STATUSES if isinstance(error, kind))
        message = str(error) if isinstance(error, MtnlgError) else "The server failed; its log has the cause."
        headers = {"retry-after": "1"} if status == 429 else None
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    field = error.field if isinstance(error, BadRequest) else None
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}, status, headers


async def _refuse(request: Request, error: Exception) -> Response:
    return _json(*_error(error))
