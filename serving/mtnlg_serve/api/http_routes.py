"""The HTTP routes."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from functools import cache, partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from mtnlg_serve.api.async_engine import AsyncEngine
from mtnlg_serve.api.call import Call
from mtnlg_serve.api.transport import metrics
from mtnlg_serve.api.transport.auth import Access
from mtnlg_serve.api.transport.http_endpoint import Endpoint, Incoming, Json, Operation, Recorder, error_response
from mtnlg_serve.api.triton.http import triton_operations
from mtnlg_serve.api.web_ui import page_routes
from mtnlg_serve.errors import NotFound, WrongMethod
from mtnlg_serve.frontend.capabilities import tasks_of
from mtnlg_serve.frontend.openai.chat import Chat
from mtnlg_serve.frontend.openai.completions import Completion, Exchange
from mtnlg_serve.tasks import TASKS, Task

_DONE = b"data: [DONE]\n\n"


def build_app(service: AsyncEngine, access: Access) -> ASGIApp:
    @cache
    def document() -> Json:
        from mtnlg_serve.api.openapi import describe_api  # On demand, to keep it out of the start-up.

        served = [each for each in operations if each.task in (None, *tasks_of(service.config))]
        return describe_api(served, service.name, access.has_key)

    async def describe(incoming: Incoming) -> Json:
        return document()

    operations = [
        *_operations(service),
        *triton_operations(service),
        Operation("GET", "/openapi.json", "This document", describe, reply="Document", errors=()),
    ]
    routes = [Route(each.path, Endpoint(each, access), methods=[each.method]) for each in operations]
    app = Starlette(routes=[*routes, *page_routes()], exception_handlers={HTTPException: _no_route})
    app.router.redirect_slashes = False
    return Recorder(app, service.metrics)


def _operations(service: AsyncEngine) -> list[Operation]:
    started = int(time.time())

    async def health(incoming: Incoming) -> Json:
        service.input_processor()
        return {"status": "ok"}

    async def scrape(incoming: Incoming) -> Response:
        return Response(service.metrics.text(), media_type=metrics.CONTENT_TYPE)

    async def model(incoming: Incoming) -> Json:
        service.check_model(incoming.path.get("name"))
        card = {"id": service.name, "object": "model", "created": started, "owned_by": "mtnlg"}
        abilities = {"tasks": tasks_of(service.config), "labels": list(service.config.labels)}
        return card | {"max_model_len": service.input_processor().context} | abilities

    async def models(incoming: Incoming) -> Json:
        return {"object": "list", "data": [await model(incoming)]}

    async def complete(incoming: Incoming) -> Json | None:
        completion = Completion(incoming.body, service.name, service.spellings)
        service.check_model(completion.model)
        call = await service.generate(completion.prompts, completion.sampling, completion.stream)
        return await _reply(incoming, completion, call)

    async def converse(incoming: Incoming) -> Json | None:
        chat = Chat(incoming.body, service.name, service.spellings)
        return await _reply(incoming, chat, await service.chat(chat))

    async def perform(task: Task, incoming: Incoming) -> Response:
        # Python's own encoder would hold the event loop for a second with a full call's embeddings.
        return Response((await service.perform(task, incoming.body)).model_dump_json(), media_type="application/json")

    operations = [
        Operation("GET", "/health", "Whether the server can answer", health, reply="Health", open=True),
        Operation("GET", "/metrics", "Prometheus metrics", scrape, errors=()),
        Operation("GET", "/v1/models", "List the model", models, reply="ModelList"),
        Operation("GET", "/v1/models/{name:path}", "Describe the model", model, reply="Model"),
    ]
    for path, summary, handler, shape in (
        ("/v1/completions", "Continue a text", complete, "Completion"),
        ("/v1/chat/completions", "Reply to a conversation", converse, "Chat"),
    ):
        shapes = f"{shape}Request", f"{shape}Response", f"{shape}Chunk"
        operations.append(Operation("POST", path, summary, handler, *shapes, task=path.split("/")[2]))
    for name, task in TASKS.items():
        summary, request, reply = task.request.__doc__ or name, task.request.__name__, task.reply.__name__
        operations.append(Operation("POST", f"/v1/{name}", summary, partial(perform, task), request, reply, task=name))
    return operations


async def _reply(incoming: Incoming, exchange: Exchange, call: Call) -> Json | None:
    async def chunks() -> AsyncIterator[list[Json]]:
        async for pieces in call.stream():
            yield [exchange.reply([piece]) for piece in pieces]
        if exchange.streams_usage:
            yield [exchange.reply([], call.usage)]

    with call:
        if not exchange.stream:
            return exchange.reply(await call.result(), call.usage)
        await incoming.stream(chunks(), _DONE)
        return None


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code == 405 and error.headers:
        return error_response(request.scope, WrongMethod(f"Use {error.headers['Allow']} here."), error.headers)
    return error_response(request.scope, NotFound("There is no such route. /openapi.json lists them."))
