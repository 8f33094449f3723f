"""A streaming parser for the tool calls in a reply."""

from __future__ import annotations

import secrets
from typing import NamedTuple

from mtnlg.text.tool_calls import AFTER_NAME, BEFORE_NAME, CLOSING, TAG
from mtnlg_serve.frontend.detokenizer import possible_start


class ToolCallPart(NamedTuple):
    """Only a call's first part has its id and name. The arguments of all its parts concatenate to JSON."""

    number: int  # Of the call in its message.
    id: str
    name: str
    arguments: str


class ToolCallParser:
    """Parses text that follows `reply_grammar`. The result does not depend on how the text is chunked."""

    def __init__(self, text_before_calls: bool) -> None:
        self._text_before_calls = text_before_calls
        self._held, self._calls = "", 0
        self._next_marker: str | None = TAG  # None once the reply can only be content.

    @property
    def calls_are_complete(self) -> bool:
        return self._calls > 0 and self._next_marker == TAG

    def parse(self, text: str, last: bool) -> tuple[str, list[ToolCallPart]]:
        text, content, parts = self._held + text, "", []
        is_opening = self._next_marker == TAG and not (self._calls or self._text_before_calls)
        if is_opening and not TAG.startswith(text[: len(TAG)]):
            self._next_marker = None  # JSON, in whose strings a tag means nothing.
        if self._next_marker is None:
            self._held = ""
            return text, []
        while True:
            before, found, after = text.partition(self._next_marker)
            if not found:
                safe = 0 if self._next_marker == AFTER_NAME else possible_start(text, self._next_marker)
                if last and not (self._next_marker == CLOSING and "\n" in text):
                    safe = len(text)
                before, self._held = text[:safe], text[safe:]
            if self._next_marker == TAG and not self._calls:
                content += before
            elif self._next_marker == AFTER_NAME and found:
                parts.append(ToolCallPart(self._calls, f"call_{secrets.token_hex(12)}", before[len(BEFORE_NAME) :], ""))
                self._calls += 1
            elif self._next_marker == CLOSING and before:
                current = parts.pop() if parts else ToolCallPart(self._calls - 1, "", "", "")
                parts.append(current._replace(arguments=before))
            if not found:
                return content, parts
            text, self._next_marker = after, {TAG: AFTER_NAME, AFTER_NAME: CLOSING, CLOSING: TAG}[found]
