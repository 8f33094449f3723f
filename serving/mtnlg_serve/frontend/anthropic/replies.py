"""The schemas of the Messages API's replies, events and errors."""

from __future__ import annotations

from typing import Literal

from mtnlg_serve.frontend.openai.schemas import Json, ReplyModel

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class TextBlock(ReplyModel, extra="forbid"):
    type: Literal["text"]
    text: str


class ThinkingBlock(ReplyModel, extra="forbid"):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(ReplyModel, extra="forbid"):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(ReplyModel, extra="forbid"):
    thinking_tokens: int


class MessageUsage(ReplyModel, extra="forbid"):
    input_tokens: int  # Those that were not cached.
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class MessageStop(ReplyModel, extra="forbid"):
    stop_reason: StopReason | None
    stop_sequence: str | None


class MessageObject(MessageStop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessageUsage


class BlockDelta(ReplyModel, extra="forbid"):
    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: str = ""
    thinking: str = ""
    signature: str = ""
    partial_json: str = ""


class MessageEvent(ReplyModel, extra="forbid"):
    """Each type has only some of these fields, as in Anthropic's API."""

    type: str
    message: MessageObject | None = None
    index: int | None = None
    content_block: ContentBlock | None = None
    delta: BlockDelta | MessageStop | None = None
    usage: MessageUsage | None = None


class TokenCount(ReplyModel, extra="forbid"):
    input_tokens: int


class MessagesErrorDetail(ReplyModel, extra="forbid"):
    type: str
    message: str
    details: Json | None = None


class MessagesError(ReplyModel, extra="forbid"):
    type: Literal["error"]
    error: MessagesErrorDetail


def error_body(status: int, code: str | None, field: str | None, message: str) -> MessagesError:
    if code == "context_length_exceeded":  # This API has no codes, so its clients look for these words.
        message = f"prompt is too long: {message}"
    detail = MessagesErrorDetail(type=_ERROR_TYPES.get(status, "invalid_request_error"), message=message)
    if field == "thread":  # The anthropic package asks for one by default. Told this, it goes on without.
        detail.details = {"error_code": "thread_unsupported_request"}
    return MessagesError(type="error", error=detail)
