"""The schemas of OpenAI's chat API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from mtnlg_serve.engine.messages import MAX_TOP_LOGPROBS
from mtnlg_serve.frontend.openai.schemas import Json, Off, OpenAIReply, OpenAIRequest, ReplyModel, RequestModel, Usage

ChatFinishReason = Literal["stop", "length", "tool_calls"]

_Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,64}$")]


class TextPart(RequestModel):
    type: Literal["text"]
    text: str


class FunctionCall(RequestModel):
    name: _Name
    arguments: str


class ToolCall(RequestModel):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int | None = None  # Clients that join a stream's deltas leave it in.


def _message_form(roles: list[str], **required: Json) -> Json:
    absent = {"tool_calls": {"type": ["null", "array"], "maxItems": 0}, "tool_call_id": {"type": "null"}}
    return {"properties": {"role": {"enum": roles}, **absent, **required}, "required": list(required)}


# For OpenAPI, the fields that each role needs. `chat_messages` checks them.
_CONTENT = {"type": ["string", "array"]}
_MESSAGE_FORMS: list[Any] = [
    _message_form(["user", "system", "developer", "assistant"], content=_CONTENT),
    _message_form(["assistant"], tool_calls={"type": "array", "minItems": 1}),
    _message_form(["tool"], content=_CONTENT, tool_call_id={"type": "string"}),
]


class Message(RequestModel, json_schema_extra={"anyOf": _MESSAGE_FORMS}):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    annotations: list[Any] | None = Field(None, max_length=0)


class Function(RequestModel):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="Arguments always follow `parameters`.")


class Tool(RequestModel):
    type: Literal["function"]
    function: Function


class FunctionName(RequestModel):
    name: _Name


class NamedTool(RequestModel):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(RequestModel):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = Field(None, description="The reply always follows `schema`.")


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(OpenAIRequest):
    messages: list[Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: ResponseFormat | None = None
    tools: list[Tool] | None = Field(None, max_length=128)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # These accept only the values that are true of this server.
    modalities: list[Literal["text"]] | None = None
    service_tier: Literal["auto", "default"] | None = None
    store: Off | None = None
    safety_identifier: str | None = Field(None, description="A label for the client's own records.")


# There may be 21 for each token, and a dict costs much less than a model.
class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(ReplyModel):
    content: SkipValidation[list[ChosenLogprob]]
    refusal: None


class ReplyMessage(ReplyModel):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str = ""
    tool_calls: Sequence[ToolCall] = ()


class ChatChoice(ReplyModel):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason


class ChatResponse(OpenAIReply):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class FunctionDelta(ReplyModel, extra="forbid"):
    name: str = ""
    arguments: str


class ToolCallDelta(ReplyModel, extra="forbid"):
    index: int
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionDelta


class Delta(ReplyModel, extra="forbid"):
    role: Literal["assistant"] = "assistant"
    content: str | None
    refusal: None = None
    reasoning_content: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()  # Not [], which pydantic would copy for every event.


class ChatChunkChoice(ReplyModel, extra="forbid"):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason | None


class ChatChunk(OpenAIReply, extra="forbid"):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
