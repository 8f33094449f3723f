"""Describes, for the OpenAPI document alone, the bodies that the routes build as plain dicts."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from mtnlg_serve.api.transport.http_endpoint import Json
from mtnlg_serve.api.triton.inference import ALIASES, OPTIONS, Inputs
from mtnlg_serve.frontend.openai import chat_schemas as chat
from mtnlg_serve.frontend.openai import completions
from mtnlg_serve.tasks import TASKS


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ErrorDetail(_Closed):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str | None


class Error(_Closed):
    error: ErrorDetail


class TritonError(_Closed):
    error: str


class Health(_Closed):
    status: Literal["ok"]


class Live(_Closed):
    live: Literal[True]


class Ready(_Closed):
    ready: Literal[True]


class Document(BaseModel):
    openapi: str
    paths: dict[str, Any]


class Model(_Closed):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    tasks: list[str]
    labels: list[str]


class ModelList(_Closed):
    object: Literal["list"]
    data: list[Model]


class _Chunk(_Closed):
    id: str
    created: int
    model: str
    usage: completions.Usage | None = None


class CompletionChunkChoice(_Closed):
    index: int
    text: str
    logprobs: completions.CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None


class CompletionChunk(_Chunk):
    object: Literal["text_completion"]
    choices: list[CompletionChunkChoice]


class FunctionDelta(_Closed):
    name: str = ""
    arguments: str


class ToolCallDelta(_Closed):
    index: int
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionDelta


class Delta(_Closed):
    role: Literal["assistant"] = "assistant"
    content: str | None
    refusal: None = None
    tool_calls: list[ToolCallDelta] = []


class ChatChunkChoice(_Closed):
    index: int
    delta: Delta
    logprobs: chat.ChatLogprobs | None
    finish_reason: chat.ChatFinishReason | None


class ChatChunk(_Chunk):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class GenerateReply(_Closed):
    """With several choices, an output is a list with an entry for each."""

    id: str = ""
    model_name: str
    model_version: str
    text_output: str | list[str]
    finish_reason: str | list[str] = []
    cumulative_logprob: float | list[float] = []
    logprobs: str | list[str] = []
    num_input_tokens: int = 0
    num_output_tokens: int | list[int] = []
    output_ids: list[int] = []
    sequence_length: int | list[int] = []


MODELS: list[type[BaseModel]] = [
    *(Error, TritonError, Health, Live, Ready, Document, Model, ModelList, GenerateReply),
    *(completions.CompletionRequest, completions.CompletionResponse, CompletionChunk),
    *(chat.ChatRequest, chat.ChatResponse, ChatChunk),
    *(shape for task in TASKS.values() for shape in (task.request, task.reply)),
]


def message_forms() -> list[Json]:
    """The fields that each role needs: a text, an assistant's calls, or a tool's result."""

    def form(roles: list[str], **needed: Json) -> Json:
        absent = {"tool_calls": {"type": ["null", "array"], "maxItems": 0}, "tool_call_id": {"type": "null"}}
        return {"properties": {"role": {"enum": roles}, **absent, **needed}, "required": list(needed)}

    content = {"type": ["string", "array"]}
    return [
        form(["user", "system", "developer", "assistant"], content=content),
        form(["assistant"], tool_calls={"type": "array", "minItems": 1}),
        form(["tool"], content=content, tool_call_id={"type": "string"}),
    ]


def generate_request(completion_fields: Json) -> Json:
    """Triton's request. Its sampling options are a completion's, and any field may be in `parameters`."""
    text, null = {"type": "string"}, {"type": "null"}
    fields = Inputs.model_json_schema()["properties"] | {name: completion_fields[name] for name in OPTIONS}
    fields |= {alias: fields[name] for alias, name in ALIASES.items()}
    fields["stop_words"] = {"type": ["string", "array"], "items": text}
    fields["sampling_parameters"] = text | {"contentMediaType": "application/json"}
    fields = {name: {"anyOf": [field, null]} for name, field in fields.items()}
    parameters = {"type": ["object", "null"], "properties": fields, "additionalProperties": False}
    return {
        "type": "object",
        "description": "It needs either `text_input` or `input_ids`.",
        "examples": [{"text_input": "Once upon a time", "parameters": {"max_tokens": 8}}],
        "properties": {"id": {"anyOf": [text, null]}, "parameters": parameters, **fields},
        "additionalProperties": False,
    }
