"""Finds the evaluation tasks' n-grams in documents, and cuts them out."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from mtnlg_data.curation.config import Decontaminate
from mtnlg_data.curation.words import Words
from mtnlg_data.documents import in_batches

# `long` marks part of a match of twice the n-gram's length or more, which no common phrase explains.
MATCH = np.dtype([("document", "<i8"), ("ngram", "<i8"), ("start", "<i4"), ("end", "<i4"), ("long", "?")])

_BLOOM_BITS = 24
_BATCH_CHARACTERS = 1 << 20
_PART_WORD = re.compile(r"\S{0,30}\s+")
_NO_MATCH = np.empty(0, MATCH)


def task_ngrams(texts: Iterable[str], settings: Decontaminate) -> np.ndarray:
    """`[2, n-grams]`: their sorted hashes, and the hashes of their first `min_words`. A short text is one n-gram."""
    batches = in_batches(texts, lambda text: len(text) + 1, _BATCH_CHARACTERS)
    found = [_batch_ngrams(batch, settings.lengths) for batch in batches]
    ngrams = np.concatenate([np.empty((2, 0), np.uint64), *found], axis=1)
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
        # A Bloom filter with two hashes rules out nearly every word as the start of an n-gram, without a search.
        self._bloom = np.zeros(1 << _BLOOM_BITS, bool)
        self._bloom[_low_bits(ngrams[1])] = self._bloom[_high_bits(ngrams[1])] = True

    def matches(self, words: Words, document: int) -> np.ndarray:
        """The matches in one document, sorted by start."""
        openings = words.ngrams(self._lengths[0])
        firsts = np.flatnonzero(self._bloom.take(_low_bits(openings)))
        firsts = firsts[self._bloom.take(_high_bits(openings[firsts]))]
        stops = (firsts[:, None] + np.array(self._lengths)).ravel()
        fits = stops <= len(words)
        firsts, stops = np.repeat(firsts, len(self._lengths))[fits], stops[fits]
        hashes = words.runs(firsts, stops)
        indices = np.searchsorted(self._ngrams, hashes)
        if not (hit := self._ngrams.take(indices, mode="clip") == hashes).any():
            return _NO_MATCH
        firsts, stops = firsts[hit], stops[hit]
        found = np.empty(len(firsts), MATCH)
        found["document"], found["ngram"] = document, indices[hit]
        found["start"], found["end"] = words.starts[firsts], words.ends[stops - 1]
        begins, ends = _merged(firsts, stops)
        found["long"] = (ends - begins >= 2 * self._lengths[-1])[np.searchsorted(begins, firsts, "right") - 1]
        return found


def count_documents(matches: np.ndarray, counts: np.ndarray) -> None:
    """Add to each n-gram's count the documents that hold it."""
    np.add.at(counts, np.unique(matches["document"] * len(counts) + matches["ngram"]) % len(counts), 1)


def cut(text: str, matches: np.ndarray, settings: Decontaminate) -> tuple[list[str], str]:
    """The fragments left once the matches are cut out, and a description for the report."""
    starts, ends = _merged(matches["start"].astype(int) - settings.margin, matches["end"].astype(int) + settings.margin)
    if len(starts) > settings.max_cuts:
        return [], f"dropped, as it holds {len(starts):,} passages from the tasks"
    spans = zip([0, *ends.tolist()], [*np.maximum(starts, 0).tolist(), len(text)], strict=True)
    fragments = [_whole_words(text, start, end).strip() for start, end in spans]
    fragments = [fragment for fragment in fragments if len(fragment) >= max(1, settings.min_piece)]
    return fragments, f"passages cut out: {len(starts):,}; pieces left: {len(fragments):,}"


def _whole_words(text: str, start: int, end: int) -> str:
    fragment = text[start:end]
    if start and (part := _PART_WORD.match(fragment)):
        fragment = fragment[part.end() :]
    if end < len(text) and (part := _PART_WORD.match(fragment[:-32:-1])):
        fragment = fragment[: -part.end()]
    return fragment


def _merged(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The union of intervals that are sorted by start."""
    reach = np.maximum.accumulate(ends)
    breaks = starts[1:] > reach[:-1]
    return starts[np.append(True, breaks)], reach[np.append(breaks, True)]


def _low_bits(hashes: np.ndarray) -> np.ndarray:
    return (hashes & (1 << _BLOOM_BITS) - 1).view(np.int64)


def _high_bits(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> 64 - _BLOOM_BITS).view(np.int64)
