"""Finds the evaluation tasks' n-grams in documents, and cuts them out."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from mtnlg_data.curation.config import Decontaminate
from mtnlg_data.curation.words import Words

# `long` marks part of a match of twice the n-gram's length or more, which no common phrase explains.
MATCH = np.dtype([("document", "<i8"), ("ngram", "<i8"), ("start", "<i4"), ("end", "<i4"), ("long", "?")])

_SIEVE_BITS = 24
_CHARACTERS_AT_ONCE = 1 << 20
_PART_WORD = re.compile(r"\S{0,30}\s+")
_NO_MATCH = np.empty(0, MATCH)


def task_ngrams(texts: Iterable[str], settings: Decontaminate) -> np.ndarray:
    """`[2, n-grams]`: their sorted hashes, and the hashes of their first `min_words`. A short text is one n-gram."""
    found = [np.empty((2, 0), np.uint64)]
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text) + 1) > _CHARACTERS_AT_ONCE:
            found.append(_batch_ngrams(batch, settings.lengths))
            batch, size = [], 0
    ngrams = np.concatenate([*found, _batch_ngrams(batch, settings.lengths)], axis=1)
    return ngrams[:, np.unique(ngrams[0], return_index=True)[1]]


def _batch_ngrams(texts: list[str], lengths: range) -> np.ndarray:
    words = Words("\n".join(texts))
    edges = np.searchsorted(words.starts, np.cumsum([0, *(len(text) + 1 for text in texts)]))
    counts, firsts = np.diff(edges), np.arange(len(words))
    sizes = np.repeat(np.minimum(counts, lengths[-1]), counts)
    fits = (sizes >= lengths[0]) & (firsts + sizes <= np.repeat(edges[1:], counts))
    firsts, sizes = firsts[fits], sizes[fits]
    return np.stack([words.runs(firsts, firsts + sizes), words.runs(firsts, firsts + lengths[0])])


class Matcher:
    def __init__(self, ngrams: np.ndarray, settings: Decontaminate) -> None:
        self._ngrams, self._lengths = np.ascontiguousarray(ngrams[0]), settings.lengths
        # Two places in a table rule out nearly every word as the start of an n-gram, without a search.
        self._sieve = np.zeros(1 << _SIEVE_BITS, bool)
        self._sieve[_low_bits(ngrams[1])] = self._sieve[_high_bits(ngrams[1])] = True

    def matches(self, words: Words, document: int) -> np.ndarray:
        """In order of their starts."""
        openings = words.ngrams(self._lengths[0])
        firsts = np.flatnonzero(self._sieve.take(_low_bits(openings)))
        firsts = firsts[self._sieve.take(_high_bits(openings[firsts]))]
        stops = (firsts[:, None] + np.array(self._lengths)).ravel()
        fits = stops <= len(words)
        firsts, stops = np.repeat(firsts, len(self._lengths))[fits], stops[fits]
        hashes = words.runs(firsts, stops)
        places = np.searchsorted(self._ngrams, hashes)
        if not (hit := self._ngrams.take(places, mode="clip") == hashes).any():
            return _NO_MATCH
        firsts, stops = firsts[hit], stops[hit]
        found = np.empty(len(firsts), MATCH)
        found["document"], found["ngram"] = document, places[hit]
        found["start"], found["end"] = words.starts[firsts], words.ends[stops - 1]
        begins, ends = _merged(firsts, stops)
        found["long"] = (ends - begins >= 2 * self._lengths[-1])[np.searchsorted(begins, firsts, "right") - 1]
        return found


def count_documents(matches: np.ndarray, counts: np.ndarray) -> None:
    """Add to each n-gram's count the documents that hold it."""
    np.add.at(counts, np.unique(matches["document"] * len(counts) + matches["ngram"]) % len(counts), 1)


def cut(text: str, matches: np.ndarray, settings: Decontaminate) -> tuple[list[str], str]:
    """What is left of the text, and what was done."""
    starts, ends = _merged(matches["start"].astype(int) - settings.margin, matches["end"].astype(int) + settings.margin)
    if len(starts) > settings.max_cuts:
        return [], f"dropped, as it holds {len(starts):,} passages from the tasks"
    spans = zip([0, *ends.tolist()], [*np.maximum(starts, 0).tolist(), len(text)], strict=True)
    pieces = [_whole_words(text, start, end).strip() for start, end in spans]
    pieces = [piece for piece in pieces if len(piece) >= max(1, settings.min_piece)]
    return pieces, f"passages cut out: {len(starts):,}; pieces left: {len(pieces):,}"


def _whole_words(text: str, start: int, end: int) -> str:
    piece = text[start:end]
    if start and (part := _PART_WORD.match(piece)):
        piece = piece[part.end() :]
    if end < len(text) and (part := _PART_WORD.match(piece[:-32:-1])):
        piece = piece[: -part.end()]
    return piece


def _merged(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The union of spans that are sorted by start."""
    reach = np.maximum.accumulate(ends)
    breaks = starts[1:] > reach[:-1]
    return starts[np.append(True, breaks)], reach[np.append(breaks, True)]


def _low_bits(hashes: np.ndarray) -> np.ndarray:
    return (hashes & (1 << _SIEVE_BITS) - 1).view(np.int64)


def _high_bits(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> 64 - _SIEVE_BITS).view(np.int64)
