"""Tokenizes a long text piece by piece, to the same ids. A tokenizer takes hundreds of bytes for each character."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer

PIECE_CHARACTERS = 1 << 15
_MARGIN = 256  # Characters on each side of a cut that may bear on the tokens next to it.
_WORD_END = re.compile(r"\w(?=\W)")


class Piece(NamedTuple):
    """The first `skip` tokens of `text[start:end]` belong to the piece before, and are there as context."""

    start: int
    end: int
    skip: int


def pieces(
    encode: Callable[[str], list[int]], text: str, longest: int | None = None, size: int | None = None
) -> Iterator[Piece]:
    """Pieces of about `size` characters. A text that would need one beyond `longest` is refused."""
    size, start, skip = size or PIECE_CHARACTERS, 0, 0
    search_from, stop = size, longest or len(text)
    while found := _WORD_END.search(text, search_from, stop):
        cut = found.end()
        margin = max(cut - _MARGIN, 0)
        before = encode(text[margin:cut])
        # The end of a word is the end of a token only if what follows leaves the tokens before it alone.
        if encode(text[margin : cut + _MARGIN])[: len(before)] != before:
            search_from = cut + _MARGIN
            continue
        yield Piece(start, cut, skip)
        start, skip, search_from, stop = margin, len(before), cut + size, cut + (longest or len(text))
    if stop < len(text):
        raise MtnlgError(f"a text has no end of a word between characters {start + size:,} and {stop:,}. Split it.")
    yield Piece(start, len(text), skip)


def with_offsets(
    tokenizer: Tokenizer, text: str, longest: int | None = None
) -> Iterator[tuple[list[int], list[tuple[int, int]]]]:
    """For each piece, its ids and the span of each in the whole text."""
    for start, end, skip in pieces(tokenizer.encode, text, longest):
        ids, offsets = tokenizer.encode_with_offsets(text[start:end])
        yield ids[skip:], [(start + left, start + right) for left, right in offsets[skip:]]


def batches(texts: Iterable[str], characters: int, count: int) -> Iterator[list[str]]:
    """Runs of up to `count` texts with up to so many characters in all. A longer text is alone."""
    batch: list[str] = []
    total = 0
    for text in texts:
        if batch and (total + len(text) > characters or len(batch) == count):
            yield batch
            batch, total = [], 0
        batch.append(text)
        total += len(text)
    if batch:
        yield batch


def special_ids(encode: Callable[[str, bool], list[int]]) -> tuple[list[int], list[int]]:
    """What `encode(text, add_special)` puts before a text, and after it."""
    plain, whole = encode("a", False), encode("a", True)
    start = next(index for index in range(len(whole) + 1) if whole[index : index + len(plain)] == plain)
    return whole[:start], whole[start + len(plain) :]
