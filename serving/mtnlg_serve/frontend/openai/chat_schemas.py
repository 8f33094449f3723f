"""The schemas of the replies of OpenAI's chat API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from pydantic import SkipValidation
from typing_extensions import TypedDict

from mtnlg_serve.frontend.chat.message_parser import ChatFinishReason
from mtnlg_serve.frontend.openai.schemas import OpenAIReply, ReplyModel, Usage


class FunctionCall(ReplyModel):
    name: str
    arguments: str


class ToolCall(ReplyModel):
    id: str
    type: Literal["function"]
    function: FunctionCall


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
