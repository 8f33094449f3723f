"""Scores a passage's windows by their IDF-weighted word overlap with a question."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

_WORD = re.compile(r"[^\W\u0e00-\U0010ffff]+|\w")  # Scripts from Thai onwards may have no spaces.
_SENTENCE_END = re.compile(r"[.!?]\s|[\n\u3002]")
_HALF_SENTENCE = 300  # The most characters.


def relevance(question: str, texts: Sequence[str]) -> list[float]:
    """For each text, the inverse document frequencies of the question's words in its best sentence, summed."""
    question_words = set(_WORD.findall(question.casefold()))
    shared = [
        [question_words.intersection(_WORD.findall(x)) for x in _SENTENCE_END.split(text.casefold())] for text in texts
    ]
    counts, total = Counter(word for text in shared for sentence in text for word in sentence), sum(map(len, shared))
    return [max(math.fsum(math.log(total / counts[word]) for word in sentence) for sentence in text) for text in shared]


def sentence_around(text: str, start: int, end: int) -> str:
    before = _SENTENCE_END.split(text[max(start - _HALF_SENTENCE, 0) : start])[-1]
    return before + text[start:end] + _SENTENCE_END.split(text[end : end + _HALF_SENTENCE])[0]
