"""Exact and MinHash-LSH deduplication. Documents are numbered in order of preference, so the lowest number stays."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import xxhash

from mtnlg_data.curation.config import NearDuplicates
from mtnlg_data.curation.words import Words, mixed

_PRODUCTS_IN_CACHE = 1 << 17
_BATCH_PAIRS = 1 << 15


def exact_key(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.strip().encode())


class MinHash:
    def __init__(self, settings: NearDuplicates, seed: int) -> None:
        self._settings = settings
        factors = [xxhash.xxh3_64_intdigest(b"%d" % row, seed) | 1 for row in range(settings.bands * settings.rows)]
        self._wide = np.array(factors, np.uint64)
        self._factors = self._wide.astype(np.uint32)
        self._products = np.empty((max(1, _PRODUCTS_IN_CACHE // len(factors)), len(factors)), np.uint32)

    def sign(self, text: str, words: Words) -> tuple[np.ndarray, np.ndarray]:
        """A key for each band, and 16 bits of each row. Two texts' rows agree as often as their Jaccard similarity."""
        if len(words):
            shingles = words.ngrams(min(self._settings.words, len(words)))
        else:
            shingles = np.array([exact_key(text)], np.uint64)
        odd = shingles.astype(np.uint32) | 1
        lowest = np.full_like(self._factors, 2**32 - 1)
        for start in range(0, len(odd), len(self._products)):
            chunk = odd[start : start + len(self._products), None]
            products = np.multiply(chunk, self._factors, out=self._products[: len(chunk)])
            np.minimum(lowest, products.min(axis=0), out=lowest)
        rows = mixed(lowest * self._wide)
        return rows.reshape(self._settings.bands, -1).sum(axis=1), rows.astype(np.uint16)


def equal_pairs(keys: np.ndarray) -> np.ndarray:
    """`[2, pairs]`: each document with the first and with the last earlier one that has its key."""
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    firsts = np.searchsorted(keys, keys[repeats])
    apart = firsts < repeats - 1
    return order[np.array([np.append(firsts, repeats[apart] - 1), np.append(repeats, repeats[apart])])]


def similar_pairs(pairs: np.ndarray, signatures: Callable[[np.ndarray], np.ndarray], similarity: float) -> np.ndarray:
    """The candidate pairs whose full signatures reach `similarity`."""
    similar = np.zeros(pairs.shape[1], bool)
    for start in range(0, len(similar), _BATCH_PAIRS):
        chunk = slice(start, start + _BATCH_PAIRS)
        earlier, later = np.split(signatures(pairs[:, chunk].ravel()), 2)
        similar[chunk] = (earlier == later).mean(axis=1) >= similarity
    return pairs[:, similar]


def join(survivors: np.ndarray, all_pairs: Iterable[np.ndarray]) -> None:
    """Union-find: point each document at the lowest number in its connected component."""
    for pairs in all_pairs:
        while (pairs := pairs[:, survivors[pairs[0]] != survivors[pairs[1]]]).size:
            roots = survivors[pairs]
            np.minimum.at(survivors, roots.max(axis=0), roots.min(axis=0))
            while not np.array_equal(further := survivors[survivors], survivors):
                survivors[:] = further
