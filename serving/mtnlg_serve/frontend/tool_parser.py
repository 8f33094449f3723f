"""How a tool call is spelt in a model's text, and a reader that takes such text apart as it comes."""

from __future__ import annotations

import secrets
from typing import NamedTuple

from mtnlg_serve.frontend.detokenizer import possible_start

# The form of Hermes and Qwen. The grammar allows no raw newline in the arguments, so `CLOSING` cannot occur in them.
TAG = "<tool_call>"
BEFORE_NAME = '\n{"name": "'
AFTER_NAME = '", "arguments": '
CLOSING = "}\n</tool_call>"


class CallPart(NamedTuple):
    """A stretch of one call. Only the first has the id and the name; the arguments of all join up to JSON."""

    number: int  # Of the call in its message.
    id: str
    name: str
    arguments: str


def spell_call(name: str, arguments: str) -> str:
    return f"{TAG}{BEFORE_NAME}{name}{AFTER_NAME}{arguments}{CLOSING}"


class CallReader:
    """Reads text that follows `reply_grammar`. However the text is cut up, the parts join up to the same message."""

    def __init__(self, text_before_calls: bool) -> None:
        self._text_before_calls = text_before_calls
        self._held, self._calls = "", 0
        self._awaited: str | None = TAG  # None once the reply can only be content.

    @property
    def calls_are_whole(self) -> bool:
        return self._calls > 0 and self._awaited == TAG

    def read(self, text: str, last: bool) -> tuple[str, list[CallPart]]:
        text, content, parts = self._held + text, "", []
        is_opening = self._awaited == TAG and not (self._calls or self._text_before_calls)
        if is_opening and not TAG.startswith(text[: len(TAG)]):
            self._awaited = None  # JSON, in whose strings a tag means nothing.
        if self._awaited is None:
            self._held = ""
            return text, []
        while True:
            before, found, after = text.partition(self._awaited)
            if not found:
                safe = 0 if self._awaited == AFTER_NAME else possible_start(text, self._awaited)
                if last and not (self._awaited == CLOSING and "\n" in text):
                    safe = len(text)
                before, self._held = text[:safe], text[safe:]
            if self._awaited == TAG and not self._calls:
                content += before
            elif self._awaited == AFTER_NAME and found:
                parts.append(CallPart(self._calls, f"call_{secrets.token_hex(12)}", before[len(BEFORE_NAME) :], ""))
                self._calls += 1
            elif self._awaited == CLOSING and before:
                begun = parts.pop() if parts else CallPart(self._calls - 1, "", "", "")
                parts.append(begun._replace(arguments=before))
            if not found:
                return content, parts
            text, self._awaited = after, {TAG: AFTER_NAME, AFTER_NAME: CLOSING, CLOSING: TAG}[found]
