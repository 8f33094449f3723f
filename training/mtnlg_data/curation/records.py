"""The record that every format's reader yields, and the splitting of a long text into several documents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple


class Record(NamedTuple):
    origin: str  # The file, and the line, row or record.
    text: str  # For the kinds "other" and "bad", the reason for skipping it.
    kind: Literal["text", "html", "other", "bad"] = "text"


def parts(chunks: Iterable[str], longest: int) -> Iterator[str]:
    """The text in parts of at most `longest` characters, ending at a paragraph, line or word where one is near."""
    held: list[str] = []
    size = 0
    for chunk in chunks:
        held.append(chunk)
        size += len(chunk)
        if size > longest:
            text, start = "".join(held), 0
            while size - start > longest:
                end = _part_end(text, start + longest // 2, start + longest)
                yield text[start:end]
                start = end
            held, size = [text[start:]], size - start
    yield "".join(held)


def _part_end(text: str, earliest: int, latest: int) -> int:
    for separator in ("\n\n", "\n", " "):
        if (index := text.rfind(separator, earliest, latest)) >= 0:
            return index + len(separator)
    return latest
