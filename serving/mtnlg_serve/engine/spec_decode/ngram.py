"""Guesses that a sequence goes on as it did the last time that it ended like this."""

from __future__ import annotations

from mtnlg_serve.engine.sequence import Sequence

_LENGTHS = (1, 2, 4, 8)  # Of the endings looked for.
_FIRST_RATES = (0.15, 0.35, 0.6, 0.8)
_LEARNING_RATE = 0.05
_CHARACTERS = 0x110000


class NgramDrafter:
    """Learns how often a guess holds after a match of each length, also from guesses that no step checked."""

    def __init__(self) -> None:
        self._rates = [list(_FIRST_RATES), list(_FIRST_RATES)]  # Greedy, and sampled.
        self._guesses: list[tuple[Sequence, int, int, int]] = []

    def propose(self, sequence: Sequence, limit: int, least_chance: float) -> list[int]:
        """Up to `limit` tokens, each with more than `least_chance` of being accepted."""
        tokens = sequence.tokens
        # As a string, the search runs in C and needs no index.
        sequence.spelling += "".join([chr(token % _CHARACTERS) for token in tokens[len(sequence.spelling) :]])
        text, end = sequence.spelling, len(tokens)
        matched, source = 0, end - 1
        for length in _LENGTHS:
            found = text.rfind(text[-length:], 0, source)
            if found < 0:
                break
            matched, source = length, found + length
        if not matched:
            return []
        self._guesses.append((sequence, end, source, matched))
        rates, chance = self._rates[sequence.temperature > 0], 1.0
        draft: list[int] = []
        while len(draft) < limit and (chance := chance * rates[_level(matched + len(draft))]) > least_chance:
            draft.append(tokens[source + len(draft) % (end - source)])  # A match that reaches the end is a loop.
        return draft

    def learn(self) -> None:
        """Compare the step's guesses with the tokens that came."""
        for sequence, end, source, matched in self._guesses:
            tokens, rates = sequence.tokens, self._rates[sequence.temperature > 0]
            for depth in range(len(tokens) - end):
                held, level = tokens[end + depth] == tokens[source + depth], _level(matched + depth)
                rates[level] += _LEARNING_RATE * (held - rates[level])
                if not held:
                    break
        self._guesses.clear()


def _level(matched: int) -> int:
    return min(matched.bit_length(), len(_LENGTHS)) - 1
