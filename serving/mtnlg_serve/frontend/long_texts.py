"""Tokenizes a prompt in pieces, so that it takes little memory, and stops early or when its client leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from mtnlg.errors import MtnlgError
from mtnlg.text import pieces
from mtnlg_serve.frontend.cancellation import check_cancelled

LONGEST_PIECE = 300_000  # Characters, on a server.
Encode = Callable[[str, bool], list[int]]  # A text, and whether to add the special tokens around it.


def encode_up_to(encode: Encode, text: str, add_special: bool, most: float, longest: int | None) -> list[int] | None:
    """The text's ids. None as soon as there prove to be more than `most` of them."""
    check_cancelled()
    if len(text) <= pieces.PIECE_CHARACTERS:
        return encode(text, add_special)
    ids, closing = pieces.special_ids(encode) if add_special else ([], [])
    shared: dict[int, int] = {}  # One object for each id makes a list of them a fifth of the size.
    end = 0
    try:
        for start, end, skip in pieces_of(encode, text, longest):
            found = encode(text[start:end], False)[skip:]
            ids += map(shared.setdefault, found, found)
            if len(ids) > most:
                return None
    except MtnlgError:
        check_cancelled()
        # A run with no words cannot be cut, but its start may show that the text is too long anyway.
        if longest and len(ids) + len(encode(text[end : end + longest], False)) > most:
            return None
        raise
    return ids + closing


def pieces_of(encode: Encode, text: str, longest: int | None) -> Iterator[pieces.Piece]:
    return pieces.pieces(partial(_encode_unless_cancelled, encode), text, longest)


def _encode_unless_cancelled(encode: Encode, text: str) -> list[int]:
    check_cancelled()
    return encode(text, False)
