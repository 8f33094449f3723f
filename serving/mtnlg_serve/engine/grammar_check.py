"""Compiles grammars, and tries each in the front end so that the workers get only sound and cheap ones."""

from __future__ import annotations

import functools
import re
from time import thread_time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mtnlg_serve.errors import BadRequest

_MOST_SECONDS = 0.25  # The workers compile between two steps, while every stream waits.
_LIMITS = LLParserLimits(verbose_errors=False)  # The default fuel bounds the work of each mask.
_QUOTED_LINE = re.compile(r"\s*(\d+ )?\|")


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """It never raises: a matcher that has failed says so."""
    return LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=_LIMITS)


def check_grammar(grammar: str, field: str) -> None:
    vocabulary, started = _bytes_only(), thread_time()
    matcher = compile_grammar(vocabulary, grammar)
    matcher.compute_bitmask()
    if matcher.is_error():
        lines = (line.strip() for line in matcher.get_error().splitlines() if not _QUOTED_LINE.match(line))
        cause = re.sub(r"^at \d+\(\d+\): ", "", " ".join(filter(None, lines)))[:300]
        raise BadRequest(f"{field}: it cannot be enforced ({cause}). Correct or simplify it.", field)
    if thread_time() - started > _MOST_SECONDS:
        raise BadRequest(f"{field}: it takes more than {_MOST_SECONDS} s to compile. Simplify it.", field)


@functools.cache
def _bytes_only() -> LLTokenizer:
    return LLTokenizer("byte")
