"""The schemas of the Responses API's replies and events."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from mtnlg_serve.frontend.openai.schemas import Json, ReplyModel

Status = Literal["in_progress", "completed", "incomplete"]


class OutputPart(ReplyModel, extra="forbid"):
    type: Literal["output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: Sequence[Any] = ()
    logprobs: Sequence[Any] = ()


class OutputMessage(ReplyModel, extra="forbid"):
    type: Literal["message"]
    id: str
    status: Status
    role: Literal["assistant"]
    content: list[OutputPart]


class OutputReasoning(ReplyModel, extra="forbid"):
    type: Literal["reasoning"]
    id: str
    status: Status
    summary: list[OutputPart]
    content: list[OutputPart]


class OutputCall(ReplyModel, extra="forbid"):
    type: Literal["function_call"]
    id: str
    status: Status
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


OutputItem = OutputMessage | OutputReasoning | OutputCall


class InputTokensDetails(ReplyModel, extra="forbid"):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(ReplyModel, extra="forbid"):
    reasoning_tokens: int


class ResponseUsage(ReplyModel, extra="forbid"):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(ReplyModel, extra="forbid"):
    reason: Literal["max_output_tokens"]


class ResponseSettings(ReplyModel):
    """What a response repeats of its request."""

    instructions: str | None
    max_output_tokens: int | None
    metadata: Json
    parallel_tool_calls: bool
    reasoning: Json | None
    temperature: float | None
    text: Json
    tool_choice: str | Json
    tools: list[Json]
    top_p: float | None


class ResponseObject(ResponseSettings, extra="forbid"):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status
    error: None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    store: Literal[False]


class InputTokenCount(ReplyModel, extra="forbid"):
    object: Literal["response.input_tokens"]
    input_tokens: int


class ResponseEvent(ReplyModel, extra="forbid"):
    """Each type has only some of these fields, as in OpenAI's API."""

    type: str
    sequence_number: int
    response: ResponseObject | None = None
    output_index: int | None = None
    item: OutputItem | None = None
    item_id: str | None = None
    content_index: int | None = None
    summary_index: int | None = None
    part: OutputPart | None = None
    delta: str | None = None
    text: str | None = None
    logprobs: Sequence[Any] = ()
    name: str | None = None
    arguments: str | None = None
    code: str | None = None
    message: str | None = None
    param: str | None = None
    error: Json | None = None
