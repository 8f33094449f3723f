"""Reads one choice's output as a message: its reasoning, its content and its tool calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from mtnlg_serve.frontend.chat.held_space import SPACE
from mtnlg_serve.frontend.chat.reasoning import ReasoningParser, Thinking
from mtnlg_serve.frontend.chat.tool_parser import CallSyntax, ToolCallParser, ToolCallPart
from mtnlg_serve.frontend.output_processor import OutputChunk

ChatFinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class MessageDelta:
    """What one chunk adds to the assistant's message. The model wrote the reasoning first, and the calls last."""

    content: str
    tool_calls: list[ToolCallPart]
    finish_reason: ChatFinishReason | None
    reasoning: str = ""
    stop_string: str | None = None


class ReplySyntax(NamedTuple):
    thinking: Thinking | None = None
    calls: CallSyntax | None = None
    leading_space: bool = False  # Whether a first space is the tokenizer's or the template's, and not the message's.
    exact_spaces: bool = False  # Whether a regex or a choice says what spaces the answer has.


class MessageParser:
    def __init__(self, syntax: ReplySyntax) -> None:
        self._space_is_due = syntax.leading_space
        self._reasoning = syntax.thinking and ReasoningParser(syntax.thinking, "\n" if syntax.exact_spaces else SPACE)
        self._calls = syntax.calls and ToolCallParser(syntax.calls)

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.tokens if self._reasoning else 0

    def parse(self, chunk: OutputChunk) -> MessageDelta:
        delta = MessageDelta(chunk.text, [], None, stop_string=chunk.stop_string)
        last = chunk.finish_reason is not None
        cut = last and (chunk.finish_reason != "stop" or chunk.stop_string is not None)
        if self._reasoning:
            delta.reasoning, delta.content = self._reasoning.parse(delta.content, chunk.offsets, last, cut)
        if delta.content and self._space_is_due:
            self._space_is_due = False
            delta.content = delta.content if self.reasoning_tokens else delta.content.removeprefix(" ")
        if self._calls:
            delta.content, delta.tool_calls = self._calls.parse(delta.content, last, cut)
        if chunk.finish_reason == "stop":
            delta.finish_reason = "tool_calls" if self._calls and self._calls.calls_are_complete else "stop"
        elif last:
            delta.finish_reason = "length"
        return delta
