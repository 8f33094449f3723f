"""A text as hashed words and n-grams, with no Python loop over either. Stored classifiers rely on these hashes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

import numpy as np

_BASE = 0x9E3779B97F4A7C15
_CODE_POINTS = 0x110000
# Kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = ((0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x323AF))
_SEPARATOR, _LETTER, _LONE = 0, 1, 2
_FEWEST_POWERS_BITS = 16
_CHUNK_CHARACTERS = 1 << 14
_GAP = re.compile(r"\W")


class Words:
    """The runs of letters and digits, whatever their case. Word i is `text[starts[i]:ends[i]]`."""

    def __init__(self, text: str) -> None:
        chunks = list(_chunks(text))
        self.starts, self.ends, self.hashes = (
            chunks[0] if len(chunks) == 1 else map(np.concatenate, zip(*chunks, strict=True))
        )
        self._hashes_of = _RangeHashes(self.hashes.copy())

    def __len__(self) -> int:
        return len(self.starts)

    def ngrams(self, length: int) -> np.ndarray:
        """A hash of each run of `length` words."""
        count = max(0, len(self) - length + 1)
        return self.runs(slice(0, count), slice(length, length + count))

    def runs(self, firsts: np.ndarray | slice, stops: np.ndarray | slice) -> np.ndarray:
        return mixed(self._hashes_of[firsts, stops])


def _chunks(text: str) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Words' starts, ends and hashes, from stretches of text that fit the processor's cache."""
    all_kinds, values = _tables()
    start = 0
    while True:
        stop = gap.start() if (gap := _GAP.search(text, start + _CHUNK_CHARACTERS)) else len(text)
        characters = np.frombuffer(f" {text[start:stop]} ".encode("utf-32-le"), "<u4").astype(np.intp)
        kinds = all_kinds.take(characters)
        gaps = (kinds[:-1] & kinds[1:]) != _LETTER  # Gap i lies before the stretch's character i.
        starts = np.flatnonzero(gaps & (kinds[1:] != _SEPARATOR))
        ends = np.flatnonzero(gaps & (kinds[:-1] != _SEPARATOR))
        yield start + starts, start + ends, mixed(_RangeHashes(values.take(characters[1:]))[starts, ends])
        if (start := stop) == len(text):
            return


class _RangeHashes:
    """Polynomial hashes of any range of a sequence, from its prefix sums. It overwrites `values`."""

    def __init__(self, values: np.ndarray) -> None:
        powers, self._inverses = _powers(max(_FEWEST_POWERS_BITS, len(values).bit_length()))
        values *= powers[: len(values)]
        self._sums = np.zeros(len(values) + 1, np.uint64)
        values.cumsum(out=self._sums[1:])

    def __getitem__(self, bounds: tuple[np.ndarray | slice, np.ndarray | slice]) -> np.ndarray:
        starts, stops = bounds
        return (self._sums[stops] - self._sums[starts]) * self._inverses[starts]


def mixed(values: np.ndarray) -> np.ndarray:
    """A hash finalizer: spreads each input bit over all 64."""
    values = (values ^ values >> 31) * 0xBF58476D1CE4E5B9
    return values ^ values >> 29


@cache
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Of the base and of its inverse, modulo 2**64."""
    forward, backward = (np.full(1 << bits, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 1 << 64)))
    return forward, backward


@cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    """Each code point's kind, and a number that it shares only with its other case."""
    points = np.arange(_CODE_POINTS, dtype=np.uint32)
    characters = points.view("U1")
    kinds = np.strings.isalnum(characters).astype(np.uint8)
    for first, last in _UNSPACED:
        kinds[first : last + 1] *= _LONE
    capitals = np.flatnonzero(np.strings.isupper(characters))
    points[capitals] = [ord(chr(point).lower()[0]) for point in capitals]
    return kinds, mixed(points.astype(np.uint64) * _BASE)
