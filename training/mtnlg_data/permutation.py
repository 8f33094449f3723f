"""A pseudorandom permutation, computed one index at a time, so that a shuffle needs no memory and no index file."""

from __future__ import annotations

import hashlib
import struct

_ROUND_KEYS = struct.Struct("<8Q")
_WORD = (1 << 64) - 1


def permuted(index: int, size: int, key: str) -> int:
    """Item `index` of the shuffle of `range(size)` seeded by `key`. Saved runs rely on this never changing."""
    round_keys = _ROUND_KEYS.unpack(hashlib.sha512(key.encode()).digest())
    half_bits = ((size - 1).bit_length() + 1) // 2
    half_mask = (1 << half_bits) - 1
    # A Feistel network permutes a power of four; cycle walking extends that to any size.
    while True:
        left, right = index >> half_bits, index & half_mask
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right ^ round_key) & half_mask)
        index = left << half_bits | right
        if index < size:
            return index


def _mix(word: int) -> int:
    """SplitMix64's finalizer."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return word ^ word >> 31
