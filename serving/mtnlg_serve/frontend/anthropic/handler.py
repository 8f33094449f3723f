"""Words a chat's reply as a message of Anthropic's, or as its stream of events."""

from __future__ import annotations

from collections.abc import Iterator

from pydantic_core import from_json

from mtnlg_serve.frontend.anthropic import replies
from mtnlg_serve.frontend.anthropic.replies import (
    BlockDelta,
    MessageEvent,
    MessageObject,
    MessageStop,
    MessageUsage,
)
from mtnlg_serve.frontend.anthropic.request import (
    CHAT_FIELDS,
    MessagesRequest,
    chat_body,
    read_request,
)
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.openai.schemas import Json
from mtnlg_serve.frontend.output_processor import TokenUsage
from mtnlg_serve.frontend.translated_reply import Part, TranslatedHandler

_SIGNATURE = "unsigned"  # Some clients send back only the thinking that has one.


class MessagesHandler(TranslatedHandler):
    chat_fields = CHAT_FIELDS

    def __init__(self, body: Json, model: str, token_bytes: TokenBytes) -> None:
        params = read_request(MessagesRequest, body)
        super().__init__(chat_body(params) | {"stop": params.stop_sequences}, params.max_tokens, model, token_bytes)
        self._max_tokens = params.max_tokens
        self._shows_thinking = not (params.thinking and params.thinking.display == "omitted")

    def _whole(self, usage: TokenUsage) -> MessageObject:
        return self._message([self._block(part) for part in self._parts], self._stop(usage), self._usage(usage))

    def _start(self, usage: TokenUsage) -> Iterator[MessageEvent]:
        stop = MessageStop(stop_reason=None, stop_sequence=None)
        yield MessageEvent(
            type="message_start", message=self._message([], stop, self._usage(usage._replace(completion=0)))
        )

    def _open(self, part: Part) -> Iterator[MessageEvent]:
        yield MessageEvent(type="content_block_start", index=part.index, content_block=self._block(part, signature=""))

    def _add(self, part: Part, text: str) -> Iterator[MessageEvent]:
        if part.kind == "text":
            yield _delta(part, BlockDelta(type="text_delta", text=text))
        elif part.kind == "call":
            yield _delta(part, BlockDelta(type="input_json_delta", partial_json=text))
        elif self._shows_thinking:
            yield _delta(part, BlockDelta(type="thinking_delta", thinking=text))

    def _close(self, part: Part) -> Iterator[MessageEvent]:
        if part.kind == "thinking":
            yield _delta(part, BlockDelta(type="signature_delta", signature=_SIGNATURE))
        yield MessageEvent(type="content_block_stop", index=part.index)

    def _end(self, usage: TokenUsage) -> Iterator[MessageEvent]:
        yield MessageEvent(type="message_delta", delta=self._stop(usage), usage=self._usage(usage))
        yield MessageEvent(type="message_stop")

    def _message(self, content: list[replies.ContentBlock], stop: MessageStop, usage: MessageUsage) -> MessageObject:
        return MessageObject(
            id=f"msg_{self._id}",
            type="message",
            role="assistant",
            model=self._model,
            content=content,
            usage=usage,
            **dict(stop),
        )

    def _block(self, part: Part, signature: str = _SIGNATURE) -> replies.ContentBlock:
        if part.kind == "text":
            return replies.TextBlock(type="text", text=part.text)
        if part.kind == "call":
            return replies.ToolUseBlock(type="tool_use", id=part.call_id, name=part.name, input=_input(part.text))
        return replies.ThinkingBlock(
            type="thinking", thinking=part.text if self._shows_thinking else "", signature=signature
        )

    def _stop(self, usage: TokenUsage) -> MessageStop:
        reason: replies.StopReason = "end_turn"
        if self._finish_reason == "tool_calls":
            reason = "tool_use"
        elif self._stop_string is not None:
            return MessageStop(stop_reason="stop_sequence", stop_sequence=self._stop_string)
        elif self._finish_reason == "length":
            is_short = self._max_tokens is not None and usage.completion < self._max_tokens
            reason = "model_context_window_exceeded" if is_short else "max_tokens"
        return MessageStop(stop_reason=reason, stop_sequence=None)

    def _usage(self, usage: TokenUsage) -> MessageUsage:
        return MessageUsage(
            input_tokens=usage.prompt - usage.cached,
            cache_read_input_tokens=usage.cached,
            cache_creation_input_tokens=0,
            output_tokens=usage.completion,
            output_tokens_details=replies.ThinkingTokens(
                thinking_tokens=min(self.chat.reasoning_tokens, usage.completion)
            ),
        )


def _delta(part: Part, delta: BlockDelta) -> MessageEvent:
    return MessageEvent(type="content_block_delta", index=part.index, delta=delta)


def _input(arguments: str) -> Json:
    """Of a call that was cut short, the arguments that are whole, as the anthropic package reads them in a stream."""
    try:
        return from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
