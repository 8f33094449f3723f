"""A streaming parser for the tool calls in a reply."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from mtnlg.text.reply_forms import CallForm
from mtnlg_serve.frontend.chat.held_space import HeldSpace
from mtnlg_serve.frontend.chat.tagged_arguments import Signature, TaggedArguments
from mtnlg_serve.frontend.detokenizer import possible_start

_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)
_SLICE = 4096  # What is left of a text is copied after each call and argument, so a long one is read in slices.


class ToolCallPart(NamedTuple):
    """Only a call's first part has its id and name. The arguments of all its parts concatenate to JSON."""

    number: int  # Of the call in its message.
    id: str
    name: str
    arguments: str


class CallSyntax(NamedTuple):
    """What a reply's grammar lets its calls look like."""

    form: CallForm
    openings: tuple[str, ...]  # An answer that starts with one of them is calls.
    after_text: bool  # Whether the form's markers start calls anywhere.
    signatures: Mapping[str, Signature]  # By name, if the form has tags.


class ToolCallParser:
    """Parses an answer that follows its grammar. The result does not depend on how the text is chunked."""

    def __init__(self, syntax: CallSyntax) -> None:
        self._syntax, form = syntax, syntax.form
        before_name = "|".join(map(re.escape, (form.before_name, *form.also_before_name)))
        own_id = f"(?:{re.escape(form.id_after_name.format(''))}\\w+)?" if form.id_after_name else ""
        self._header = re.compile(f"(?:{before_name})([\\w.-]+){own_id}{re.escape(form.after_name)}")
        self._place, self._held, self._calls = "start", "", 0
        self._space = HeldSpace()
        self._arguments: _JsonArguments | TaggedArguments | None = None

    @property
    def calls_are_complete(self) -> bool:
        return self._calls > 0 and self._arguments is None

    def parse(self, text: str, last: bool, cut: bool = False) -> tuple[str, list[ToolCallPart]]:
        """With `cut`, the reply was ended early, and what may be the start of a marker is dropped."""
        text, self._held, content = self._held + text, "", ""
        if self._place == "start":
            text = self._start(text, last, cut)
        if self._place == "text":
            content, text = self._text(text, last, cut)
        return content, self._joined_parts(text) if self._place == "calls" else []

    def _start(self, text: str, last: bool, cut: bool) -> str:
        begun, openings = self._space.without_leading(text), self._syntax.openings
        if begun.startswith(openings):
            self._place = "calls"
        elif any(opening.startswith(begun) for opening in openings) and (not last or (cut and begun)):
            self._held = begun
        else:
            self._place = "text"
        return begun

    def _text(self, text: str, last: bool, cut: bool) -> tuple[str, str]:
        """White space before a call is the template's, which writes it again."""
        if not self._syntax.after_text:
            return self._space.release() + text, ""
        markers = self._syntax.form.markers
        if starts := [start for marker in markers if (start := text.find(marker)) >= 0]:
            self._place = "calls"
            return self._space.without_trailing(text[: min(starts)]), text[min(starts) :]
        safe = min(possible_start(text, marker) for marker in markers)
        if last and not (cut and safe < len(text)):
            return self._space.release() + text, ""
        self._held = text[safe:]
        return self._space.without_trailing(text[:safe]), ""

    def _joined_parts(self, text: str) -> list[ToolCallPart]:
        """At most one for each call."""
        parts = (part for start in range(0, len(text), _SLICE) for part in self._parts(text[start : start + _SLICE]))
        calls = (list(group) for _, group in groupby(parts, lambda part: part.number))
        return [call[0]._replace(arguments="".join(part.arguments for part in call)) for call in calls]

    def _parts(self, text: str) -> Iterator[ToolCallPart]:
        form, text, self._held = self._syntax.form, self._held + text, ""
        while True:
            call_id = name = ""
            if self._arguments is None:
                if not (header := self._header.search(text)):
                    self._held = text
                    return
                name, text, self._calls = header[1], text[header.end() :], self._calls + 1
                call_id = secrets.token_hex(12)[: form.id_length] if form.id_length else f"call_{secrets.token_hex(12)}"
                signature = self._syntax.signatures.get(name)
                self._arguments = (
                    TaggedArguments(form.tags, signature, form.closing) if form.tags and signature else _JsonArguments()
                )
            arguments, rest = self._arguments.read(text)
            if name or arguments:
                yield ToolCallPart(self._calls - 1, call_id, name, arguments)
            if rest is None:
                return
            text, self._arguments = rest, None


class _JsonArguments:
    """Finds the end of a JSON object."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._in_escape = 0, False, False

    def read(self, text: str) -> tuple[str, str | None]:
        """More of the object, and the text after it once it has ended."""
        skipped = int(self._in_escape)
        self._in_escape &= not text
        for found in _STRUCTURE.finditer(text, skipped):
            self._in_escape = found[0] == "\\"
            if found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    return text[: found.end()], text[found.end() :]
        return text, None
