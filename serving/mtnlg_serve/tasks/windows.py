"""Splits a long text into windows whose prompts fit the context."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mtnlg_serve.tasks.prompts import Prompter

MIN_WINDOW_TOKENS = 8
_BREAKS = (re.compile(r"[.!?]['\"\u201d)]?\s+|[\n\u3002]\s*"), re.compile(r"\s+"))


class Window(NamedTuple):
    start: int  # In characters.
    text: str
    prompt: list[int]


def windows(
    prompter: Prompter,
    text: str,
    prompt: Callable[[str], list[int]],
    reply_tokens: int,
    overlap: float,
    field: str,
    max_characters: int | None = None,
) -> Iterator[Window]:
    """Windows that cover `text`, split between sentences where possible. `overlap` is a fraction of a window."""
    longest = prompter.input_processor.context - reply_tokens
    starts = [*prompter.input_processor.token_starts(text, prompter.field), len(text)]
    room, start = longest - len(prompt("")), 0
    while start < len(text):
        first, size = bisect_left(starts, start), room
        while True:
            if size < min(MIN_WINDOW_TOKENS, len(starts) - 1):
                raise prompter.no_room(field)
            end = min(starts[min(first + size, len(starts) - 1)], start + (max_characters or len(text)))
            if end < len(text):
                end = _break_before(text, max(end, start + 1), start + (end - start) * 3 // 4)
            tokens = prompt(text[start:end].strip())
            if len(tokens) <= longest:
                break
            size -= len(tokens) - longest  # A window can take more tokens alone than within the whole text.
        if text[start:end].strip():
            yield Window(start, text[start:end], tokens)
        shared = int((end - start) * overlap) if end < len(text) else 0
        start = _break_before(text, end - shared, end - shared * 3 // 2)


def _break_before(text: str, end: int, earliest: int) -> int:
    for pattern in _BREAKS:
        if found := list(pattern.finditer(text, earliest, end)):
            return found[-1].end()
    return end
