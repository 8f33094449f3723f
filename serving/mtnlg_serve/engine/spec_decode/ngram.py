"""Proposes draft tokens by n-gram lookup: those that followed the last earlier occurrence of the sequence's suffix."""

from __future__ import annotations

from functools import lru_cache

from mtnlg_serve.engine.sequence import Sequence

_LENGTHS = (1, 2, 4, 8)  # Of the suffixes looked for.
_PRIOR_RATES = (0.15, 0.35, 0.6, 0.8)
_LEARNING_RATE = 0.05
_CHARACTERS = 0x110000
_MAX_SALTS = 1024


class NgramDrafter:
    """Learns the acceptance rate after a match of each length, also from matches that were not proposed."""

    def __init__(self) -> None:
        # For each cache salt, greedy and sampled: one client's text must not show in the pace of another's.
        self._rates = lru_cache(_MAX_SALTS)(lambda salt, is_sampled: list(_PRIOR_RATES))
        self._proposals: list[tuple[Sequence, int, int, int]] = []

    def propose(self, sequence: Sequence, limit: int, threshold: float) -> list[int]:
        """Up to `limit` tokens, each with an acceptance probability above `threshold`."""
        tokens = sequence.tokens
        # As a string, the search runs in C and needs no index.
        sequence.ngram_text += "".join([chr(token % _CHARACTERS) for token in tokens[len(sequence.ngram_text) :]])
        text, end = sequence.ngram_text, len(tokens)
        matched, source = 0, end - 1
        for length in _LENGTHS:
            found = text.rfind(text[-length:], 0, source)
            if found < 0:
                break
            matched, source = length, found + length
        if not matched:
            return []
        self._proposals.append((sequence, end, source, matched))
        rates, chance = self._rates_of(sequence), 1.0
        draft: list[int] = []
        while len(draft) < limit and (chance := chance * rates[_level(matched + len(draft))]) > threshold:
            draft.append(tokens[source + len(draft) % (end - source)])  # It repeats past the end.
        return draft

    def learn(self) -> None:
        """Update the acceptance rates from the tokens that the step sampled."""
        for sequence, end, source, matched in self._proposals:
            tokens, rates = sequence.tokens, self._rates_of(sequence)
            for depth in range(len(tokens) - end):
                accepted, level = tokens[end + depth] == tokens[source + depth], _level(matched + depth)
                rates[level] += _LEARNING_RATE * (accepted - rates[level])
                if not accepted:
                    break
        self._proposals.clear()

    def _rates_of(self, sequence: Sequence) -> list[float]:
        return self._rates(sequence.sampling.cache_salt or None, sequence.temperature > 0)


def _level(matched: int) -> int:
    return min(matched.bit_length(), len(_LENGTHS)) - 1
