"""Incremental detokenization, which holds back incomplete characters and anything that may begin a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from mtnlg.text.tokenizer import Tokenizer

_Decoder = codecs.getincrementaldecoder("utf-8")


class TokenBytes(dict[int, bytes]):
    """Caches the bytes that each token adds to a reply's text. Special tokens add none; `raw` has theirs."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> bytes:
        self[token] = b"" if self.is_special(token) else self.raw(token)
        return self[token]

    def raw(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def is_special(self, token: int) -> bool:
        return self._tokenizer is not None and self._tokenizer.is_special(token)

    def prompt_text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens) if self._tokenizer else ""

    def offsets(self, tokens: Sequence[int], text: str) -> list[int]:
        """The character of `text` at which each of its tokens starts."""
        decoder, offsets, offset = _Decoder("replace"), [], 0
        for token in tokens:
            offsets.append(offset + _interrupts_character(decoder, self.raw(token)))
            decoded = decoder.decode(self.raw(token))
            if not text.startswith(decoded, offset):  # The tokenizer added it, or a space before it.
                decoded = "" if self.is_special(token) else decoded.removeprefix(" ")
            offset = min(offset + len(decoded), len(text))
        return offsets


class IncrementalDetokenizer:
    def __init__(self, stops: Sequence[str], min_tokens: int = 0) -> None:
        """A stop string that is complete within the first `min_tokens` tokens is just text."""
        self._early_tokens = min_tokens
        self._stops, self._decoder = stops, _Decoder("replace")
        self._held = ""
        self._length = 0  # Characters so far, held back or not.
        self.stopped: str | None = None  # The stop string that matched.

    def offset(self, data: bytes) -> int:
        """The character at which `data` would start."""
        return self._length + _interrupts_character(self._decoder, data)

    def add(self, data: bytes, last: bool = False) -> str:
        """Returns the text that is now certain to be part of the reply."""
        fresh = self._decoder.decode(data, last)
        self._length += len(fresh)
        if not self._stops:
            return fresh
        text = self._held + fresh
        self._early_tokens -= not last
        ends_after = len(self._held) if self._early_tokens < 0 else len(text)
        found = [(at, x) for x in self._stops if (at := text.find(x, max(ends_after - len(x) + 1, 0))) >= 0]
        if found:
            (position, self.stopped), self._held = min(found), ""
            return text[:position]
        safe = len(text) if last else min(possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def _interrupts_character(decoder: codecs.IncrementalDecoder, data: bytes) -> bool:
    """Whether `data` leaves a character unfinished, so that U+FFFD comes before it."""
    return bool(decoder.getstate()[0] and data and data[0] & 0xC0 != 0x80)


def possible_start(text: str, stop: str) -> int:
    """Where the longest suffix of `text` that is a prefix of `stop` starts; `len(text)` if there is none."""
    position = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while position >= 0 and not stop.startswith(text[position:]):
        position = text.find(stop[0], position + 1)
    return len(text) if position < 0 else position
