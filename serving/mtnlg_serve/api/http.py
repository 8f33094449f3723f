"""The HTTP routes."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from mtnlg_serve.api import metrics
from mtnlg_serve.api.access import Access
from mtnlg_serve.api.asgi import Endpoint, Exchange, Json, Operation, Recorder, error_response
from mtnlg_serve.api.completions import Completion
from mtnlg_serve.api.page import page_routes
from mtnlg_serve.api.service import Call, Service
from mtnlg_serve.errors import NotFound, WrongMethod

_DONE = b"data: [DONE]\n\n"


def build_app(service: Service, access: Access) -> ASGIApp:
    operations = _operations(service)
    routes = [Route(each.path, Endpoint(each, access), methods=[each.method]) for each in operations]
    app = Starlette(routes=[*routes, *page_routes()], exception_handlers={HTTPException: _no_route})
    app.router.redirect_slashes = False
    return Recorder(app, service.metrics)


def _operations(service: Service) -> list[Operation]:
    started = int(time.time())

    async def health(exchange: Exchange) -> Json:
        service.intake()
        return {"status": "ok"}

    async def scrape(exchange: Exchange) -> Response:
        return Response(service.metrics.text(), media_type=metrics.CONTENT_TYPE)

    async def model(exchange: Exchange) -> Json:
        service.check_model(exchange.path.get("name"))
        card = {"id": service.name, "object": "model", "created": started, "owned_by": "mtnlg"}
        return card | {"max_model_len": service.intake().context}

    async def models(exchange: Exchange) -> Json:
        return {"object": "list", "data": [await model(exchange)]}

    async def complete(exchange: Exchange) -> Json | None:
        completion = Completion(exchange.body, service.name, service.spellings)
        service.check_model(completion.model)
        with await service.generate(completion.prompts, completion.sampling, completion.stream) as call:
            if not completion.stream:
                return completion.reply(await call.result(), (call.prompt_tokens, call.completion_tokens))
            await exchange.stream(_chunks(call, completion), _DONE)
            return None

    return [
        Operation("GET", "/health", "Whether the server can answer", health, open=True),
        Operation("GET", "/metrics", "Prometheus metrics", scrape, errors=()),
        Operation("GET", "/v1/models", "List the model", models),
        Operation("GET", "/v1/models/{name:path}", "Describe the model", model),
        Operation("POST", "/v1/completions", "Continue a text", complete),
    ]


async def _chunks(call: Call, completion: Completion) -> AsyncIterator[list[Json]]:
    async for pieces in call.stream():
        yield [completion.reply([piece]) for piece in pieces]
    if completion.streams_usage:
        yield [completion.reply([], (call.prompt_tokens, call.completion_tokens))]


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code == 405 and error.headers:
        return error_response(request.scope, WrongMethod(f"Use {error.headers['Allow']} here."), error.headers)
    return error_response(request.scope, NotFound("There is no such route. /openapi.json lists them."))
