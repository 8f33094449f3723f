"""The shapes of OpenAI's chat API. The reply models describe what `Chat.reply` builds as plain dicts."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mtnlg_serve.engine.messages import MAX_TOP_LOGPROBS
from mtnlg_serve.frontend.openai.completions import Off, Options, Shape, Usage

ChatFinishReason = Literal["stop", "length", "tool_calls"]

_Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,64}$")]


class TextPart(Shape):
    type: Literal["text"]
    text: str


class FunctionCall(Shape):
    name: _Name
    arguments: str


class ToolCall(Shape):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int | None = None  # Clients that join a stream's deltas leave it in.


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    annotations: list[Any] | None = Field(None, max_length=0)


class Function(Shape):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="Arguments always follow `parameters`.")


class Tool(Shape):
    type: Literal["function"]
    function: Function


class FunctionName(Shape):
    name: _Name


class NamedTool(Shape):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Shape):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = Field(None, description="The reply always follows `schema`.")


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(Options):
    messages: list[Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: ResponseFormat | None = None
    tools: list[Tool] | None = Field(None, max_length=128)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    # Of these, only the values that describe this server are taken.
    modalities: list[Literal["text"]] | None = None
    service_tier: Literal["auto", "default"] | None = None
    store: Off | None = None
    safety_identifier: str | None = Field(None, description="A label for the client's own records.")


class TokenLogprob(BaseModel, defer_build=True):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(BaseModel, defer_build=True):
    content: list[ChosenLogprob]
    refusal: None


class ReplyMessage(BaseModel, defer_build=True):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: list[ToolCall] = []


class ChatChoice(BaseModel, defer_build=True):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason


class ChatResponse(BaseModel, defer_build=True):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
