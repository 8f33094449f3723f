"""Translates between the messages of `mtnlg.v1` and the bodies and replies of the HTTP routes."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf.message import Message
from pydantic import BaseModel

from mtnlg_serve.api.transport.body_limits import read_object
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.cancellation import check_cancelled
from mtnlg_serve.frontend.openai.schemas import Json
from mtnlg_serve.tasks.embeddings import EmbeddingsReply
from mtnlg_serve.tasks.rerank import RerankReply
from mtnlg_serve.tasks.tokenize import DetokenizeReply, TokenizeReply
from mtnlg_serve.v1 import service_pb2 as messages


def fields(message: Message) -> Json:
    """The fields that are set, as plain values."""
    check_cancelled()
    found: Json = {}
    for field, value in message.ListFields():
        if not field.is_repeated:
            found[field.name] = fields(value) if field.message_type else value
        elif field.message_type and field.message_type.GetOptions().map_entry:
            found[field.name] = {key: value[key] for key in value}
        else:
            found[field.name] = list(map(fields, value) if field.message_type else value)
    if "token_ids" in found:
        found["token_ids"] = [each.get("ids", []) for each in found["token_ids"]]
    return found


def chat_body(request: messages.ChatRequest | messages.TokenizeRequest) -> Json:
    """The same request as an OpenAI chat body."""
    body = fields(request)
    body |= body.pop("sampling", {})
    for message in body.get("messages", ()):
        message.setdefault("content", None if "tool_calls" in message else "")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                {"id": call.get("id", ""), "function": {key: call.get(key, "") for key in ("name", "arguments")}}
                for call in calls
            ]
    for index, tool in enumerate(body.get("tools", ())):
        if "parameters" in tool:
            tool["parameters"] = read_object(tool["parameters"], "tools")
        body["tools"][index] = {"type": "function", "function": tool}
    if "tool_name" in body:
        body["tool_choice"] = {"type": "function", "function": {"name": body.pop("tool_name")}}
    if schema := body.pop("json_schema", None):
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": read_object(schema, "json_schema")}}
    if "chat_template_kwargs" in body:
        body["chat_template_kwargs"] = read_object(body["chat_template_kwargs"], "chat_template_kwargs")
    return body


def tokenize_body(request: messages.TokenizeRequest) -> Json:
    return ({} if request.messages else {"texts": []}) | chat_body(request)


def detokenize_body(request: messages.DetokenizeRequest) -> Json:
    return {"token_ids": []} | fields(request)


def rerank_body(request: messages.RerankRequest) -> Json:
    return {"query": "", "documents": []} | fields(request)


def embed_body(request: messages.EmbedRequest) -> Json:
    if bool(request.texts) == bool(request.token_ids):
        raise bad_field("texts", "give either them or token_ids.")
    body = fields(request)
    body["input"] = body.pop("texts", None) or body.pop("token_ids")
    return body | {"encoding_format": "base64"}


def response(kind: type[Message], reply: BaseModel) -> Message:
    """A message with the reply's fields. A list is added item by item, so that no one call holds the GIL for long."""
    lists = {name: value for name, value in reply if isinstance(value, list) and value}
    lists = {name: value for name, value in lists.items() if isinstance(value[0], BaseModel)}
    message = kind(**reply.model_dump(exclude=set(lists)))
    for name, items in lists.items():
        _add(getattr(message, name), (item.model_dump() for item in items))
    return message


def tokenize_response(reply: TokenizeReply) -> Message:
    message = messages.TokenizeResponse(start_id=reply.start_id)
    _add(message.token_ids, ({"ids": ids} for ids in reply.token_ids))
    return message


def detokenize_response(reply: DetokenizeReply) -> Message:
    return messages.DetokenizeResponse(texts=reply.texts)


def embed_response(reply: EmbeddingsReply) -> Message:
    def result(data: Any, dropped_tokens: int) -> Json:
        return {"embedding": np.frombuffer(b64decode(data), "<f4").tolist(), "dropped_tokens": dropped_tokens}

    message = messages.EmbedResponse(usage=messages.Usage(prompt_tokens=reply.usage.prompt_tokens))
    _add(message.results, (result(each.embedding, each.dropped_tokens) for each in reply.data))
    return message


def rerank_response(reply: RerankReply) -> Message:
    message = messages.RerankResponse(usage=messages.Usage(prompt_tokens=reply.usage.prompt_tokens))
    _add(message.results, (each.model_dump() for each in reply.results))
    return message


def _add(repeated: Any, items: Iterable[Json]) -> None:
    for item in items:
        check_cancelled()
        repeated.add(**item)
