"""The routes of the protocols that are translated to chat."""

from __future__ import annotations

from collections.abc import AsyncIterator
from functools import partial

from mtnlg_serve.api.async_engine import AsyncEngine
from mtnlg_serve.api.transport.http_endpoint import ErrorBody, ErrorDetail, HttpRequest, Operation, Reply
from mtnlg_serve.api.transport.offload import in_thread, offload
from mtnlg_serve.frontend.anthropic.handler import MessagesHandler, count_tokens
from mtnlg_serve.frontend.anthropic.replies import MessageEvent, MessageObject, MessagesError, TokenCount, error_body
from mtnlg_serve.frontend.anthropic.request import CountTokensRequest, MessagesRequest, read_request
from mtnlg_serve.frontend.openai.schemas import ReplyModel
from mtnlg_serve.frontend.responses.handler import ResponsesHandler
from mtnlg_serve.frontend.responses.replies import ResponseEvent, ResponseObject
from mtnlg_serve.frontend.responses.request import ResponsesRequest
from mtnlg_serve.frontend.translated_reply import TranslatedHandler
from mtnlg_serve.frontend.translated_request import own_field_names


def protocol_operations(engine: AsyncEngine) -> list[Operation]:
    async def responses(request: HttpRequest) -> Reply:
        handler = await offload(partial(ResponsesHandler, request.body, engine.name, engine.token_bytes))
        return await _reply(engine, request, handler, lambda status, error: handler.error_event(error.model_dump()))

    async def messages(request: HttpRequest) -> Reply:
        handler = await offload(partial(MessagesHandler, request.body, engine.name, engine.token_bytes))
        return await _reply(engine, request, handler, _messages_error)

    async def count(request: HttpRequest) -> Reply:
        params = await offload(partial(read_request, CountTokensRequest, request.body))
        engine.check_model(params.model)
        return await in_thread(partial(count_tokens, params, engine.input_processor(), engine.token_bytes))

    openai = partial(Operation, "POST", task="chat")
    anthropic = partial(openai, error_body=_messages_error, error=MessagesError)
    return [
        openai("/v1/responses", "OpenAI's Responses API", responses, ResponsesRequest, ResponseObject, ResponseEvent),
        anthropic("/v1/messages", "Anthropic's Messages API", messages, MessagesRequest, MessageObject, MessageEvent),
        anthropic("/v1/messages/count_tokens", "Count a prompt's tokens", count, CountTokensRequest, TokenCount),
    ]


async def _reply(engine: AsyncEngine, request: HttpRequest, handler: TranslatedHandler, failure: ErrorBody) -> Reply:
    with own_field_names(handler.chat_fields):
        group = await engine.chat(handler.chat)

    async def events() -> AsyncIterator[list[ReplyModel]]:
        async for chunks in group.stream():
            for chunk in chunks:
                yield await group.build(partial(handler.events, chunk, group.usage))

    with group:
        if not handler.chat.stream:
            (chunk,) = await group.result()
            return await group.build(partial(handler.reply, chunk, group.usage))
        await request.stream(events(), named=True, error_event=failure)
        return None


def _messages_error(status: int, error: ErrorDetail) -> MessagesError:
    return error_body(status, error.code, error.param, error.message)
