"""Tokenizes by looking words up, for tokenizers whose ids for a word cannot depend on its neighbours."""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Sequence
from itertools import chain, filterfalse
from typing import Any

from mtnlg.text.tokenizer import Tokenizer

_WORD_GAP = re.compile(r" (?<=[^\s\u180e] )")  # Some regex engines count U+180E as white space.
_MAX_BYTES = 1 << 27
_FEW_WORDS, _MAX_NEW_FRACTION = 10_000, 0.6
_ENTRY_BYTES, _CHARACTER_BYTES = 140, 4
# The splitting patterns of Llama 3 and Qwen. As in GPT-2's, no match looks behind itself or crosses such a gap.
_PATTERNS = [
    {
        "Regex": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    }
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]


class WordCache:
    """`tokenizers` caches only BPE merges. Most of its time goes on pre-tokenizing, and on offsets that go unread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}  # The ids of a space and the word.
        self._bytes = 0

    def encode_batch(self, texts: Sequence[str]) -> list[array[int]]:
        """Several threads may call this at once, since a full table is replaced and never emptied."""
        if self._bytes > _MAX_BYTES:
            self._known, self._bytes = {}, 0
        known, split = self._known, list(map(_WORD_GAP.split, texts))
        firsts = [words.pop(0) for words in split]
        new = list(dict.fromkeys(filterfalse(known.__contains__, chain.from_iterable(split))))
        if len(new) > max(_FEW_WORDS, _MAX_NEW_FRACTION * sum(map(len, split))):  # Such as a table of numbers.
            return [array("I", ids) for ids in self._tokenizer.encode_batch(texts)]
        encoded = iter(self._tokenizer.encode_batch([*firsts, *(" " + word for word in new)]))
        results = [array("I", next(encoded)) for _ in texts]
        known.update(zip(new, (array("I", ids).tobytes() for ids in encoded), strict=True))
        self._bytes += _ENTRY_BYTES * len(new) + _CHARACTER_BYTES * sum(map(len, new))
        for ids, words in zip(results, split, strict=True):
            ids.frombytes(b"".join(map(known.__getitem__, words)))
        return results


def splits_at_spaces(tokenizer: Tokenizer) -> bool:
    """Whether cutting a text before each space that follows a visible character is known to change no id."""
    pipeline = json.loads(tokenizer.serialize()[0])
    if pipeline["model"].get("dropout") or any(
        token["rstrip"] or token["single_word"] or _WORD_GAP.search(token["content"])
        for token in pipeline["added_tokens"]
    ):
        return False
    normalizer, splitter = (pipeline["normalizer"] or {}).get("type"), pipeline["pre_tokenizer"] or {}
    *earlier, last = splitter.get("pretokenizers") or [splitter]
    if last.get("type") == "BertPreTokenizer":
        # Its normalizer adds and deletes characters, so a token that is matched after it could cross a gap.
        literal = not any(token["normalized"] for token in pipeline["added_tokens"])
        return literal and not earlier and normalizer in (None, "BertNormalizer")
    if last.get("type") != "ByteLevel" or last["add_prefix_space"] or normalizer not in (None, "NFC"):
        return False
    if last["use_regex"]:
        return all(step["type"] == "Digits" for step in earlier)
    return len(earlier) == 1 and _is_known_split(earlier[0])


def _is_known_split(step: dict[str, Any]) -> bool:
    return step.get("pattern") in _PATTERNS and step["behavior"] == "Isolated" and not step["invert"]
