"""Builds an encoder's inputs, `[CLS] first [SEP] second [SEP]`, for both training and serving.

The tokenizer says how many separators come between two texts, and whether the second is a segment of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mtnlg.errors import MtnlgError
from mtnlg.text.pieces import with_offsets
from mtnlg.text.tokenizer import Tokenizer

# The settings of BERT's own SQuAD runs, in tokens.
WINDOW, WINDOW_OVERLAP, LONGEST_QUESTION, LONGEST_ANSWER = 384, 128, 64, 30


class Pair(NamedTuple):
    """One text, or two."""

    ids: list[int]
    boundary: int  # Where the second segment starts; without one, the end.
    dropped: int = 0  # How many tokens were cut to make it fit.
    kept: tuple[int, ...] = ()  # How many tokens of each text it has.

    @property
    def segments(self) -> list[int]:
        return [0] * self.boundary + [1] * (len(self.ids) - self.boundary)


class Window(NamedTuple):
    """A question with a part of its context."""

    pair: Pair
    offsets: list[tuple[int, int]]  # The character span in the context of each token from `context_start` on.

    @property
    def context_start(self) -> int:
        return len(self.pair.ids) - 1 - len(self.offsets)

    def tokens_of(self, start: int, end: int) -> tuple[int, int] | None:
        """The indices of the first and last token of the context's characters [start, end), if it holds them all."""
        inside = [index for index, (left, right) in enumerate(self.offsets) if left < end and right > start]
        if not inside or self.offsets[0][0] > start or self.offsets[-1][1] < end:
            return None
        return self.context_start + inside[0], self.context_start + inside[-1]


class AnswerSpan(NamedTuple):
    score: float  # The sum of its start and end logits.
    start: int  # In characters of the context.
    end: int


class PairFormat:
    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        """`limit` is the most tokens in a sequence, the special ones included."""
        if tokenizer.cls_id is None or tokenizer.sep_id is None:
            raise MtnlgError(
                "A BERT model needs a tokenizer with [CLS] and [SEP], and this one has none. Name another."
            )
        self._separators, self._has_segments = tokenizer.pair_layout
        self._room = limit - 2 - self._separators  # For the two texts of a pair.
        if self._room < 2:
            fewest = 4 + self._separators
            raise MtnlgError(f"{limit} tokens cannot hold two texts with [CLS] and [SEP]. Allow {fewest} or more.")
        self.tokenizer, self.limit, self._cls, self._sep = tokenizer, limit, tokenizer.cls_id, tokenizer.sep_id

    def kept(self, first: int, second: int | None = None) -> tuple[int, ...]:
        """How many tokens fit, of texts of these lengths. The longer one is cut first, as transformers does."""
        if second is None:
            return (min(first, self.limit - 2),)
        shorter = min(first, second, self._room // 2)
        shares = (self._room - shorter, shorter) if first > second else (shorter, self._room - shorter)
        return min(shares[0], first), min(shares[1], second)

    def join(self, first: Sequence[int], second: Sequence[int] | None = None) -> Pair:
        """What does not fit is cut from the end."""
        if second is None:
            ids = [self._cls, *first[: self.limit - 2], self._sep]
            return Pair(ids, len(ids), len(first) + 2 - len(ids), (len(ids) - 2,))
        kept = self.kept(len(first), len(second))
        opening = [self._cls, *first[: kept[0]], *[self._sep] * self._separators]
        ids = [*opening, *second[: kept[1]], self._sep]
        return Pair(ids, len(opening if self._has_segments else ids), len(first) + len(second) - sum(kept), kept)

    def encode(self, texts: Sequence[str], seconds: Sequence[str] | None = None) -> list[Pair]:
        firsts = self.tokenizer.encode_batch(texts)
        if seconds is None:
            return [self.join(first) for first in firsts]
        return [self.join(*both) for both in zip(firsts, self.tokenizer.encode_batch(seconds), strict=True)]

    def windows(self, question: str, context: str) -> list[Window]:
        """Overlapping windows that cover the context; none if it has no tokens."""
        return list(self.each_window(question, context))

    def each_window(self, question: str, context: str, longest_piece: int | None = None) -> Iterator[Window]:
        """Tokenizes the context only as far as the windows that are asked for."""
        whole_query = self.tokenizer.encode(question)
        query = whole_query[: min(LONGEST_QUESTION, self._room // 2)]
        room = self._room - len(query)
        stride = room - min(WINDOW_OVERLAP, room // 2)
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []

        def first_window() -> Window:
            pair = self.join(query, ids[:room])
            return Window(pair._replace(dropped=len(whole_query) - len(query)), offsets[:room])

        for more_ids, more_offsets in with_offsets(self.tokenizer, context, longest_piece):
            ids += more_ids
            offsets += more_offsets
            while len(ids) > room:
                yield first_window()
                del ids[:stride], offsets[:stride]
        if ids:
            yield first_window()


def best_span(window: Window, logits: np.ndarray) -> AnswerSpan:
    """The likeliest answer within the context, from the span head's [tokens, 2] for the whole window."""
    count = len(window.offsets)
    starts, ends = logits[window.context_start : window.context_start + count].T
    ends_ahead = np.lib.stride_tricks.sliding_window_view(
        np.pad(ends, (0, LONGEST_ANSWER - 1), constant_values=-np.inf), LONGEST_ANSWER
    )
    scores = starts[:, None] + ends_ahead
    first, extra = divmod(int(scores.argmax()), LONGEST_ANSWER)
    return AnswerSpan(float(scores[first, extra]), window.offsets[first][0], window.offsets[first + extra][1])
