"""Tries a user's grammar in a resource-limited process, which reads it from standard input and prints any error.

A schema can make llguidance overflow its stack or take all memory, and neither can be caught in the process that does.
"""

from __future__ import annotations

import random
import resource
import sys
import threading
from time import thread_time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_MAX_SECONDS = 0.25  # The workers compile one grammar at a time, while later ones wait.
_STACK_BYTES = 1 << 20  # An eighth of what a worker has.
_HEAP_BYTES = 1 << 30
_STEPS = 32
_LIMITS = LLParserLimits(verbose_errors=False)  # The default fuel bounds the work of each mask.


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """It never raises: a matcher that has failed says so."""
    return LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=_LIMITS)


def _try(grammar: str) -> None:
    vocabulary, rng, started = LLTokenizer("byte"), random.Random(0), thread_time()
    matcher = compile_grammar(vocabulary, grammar)
    for _ in range(_STEPS):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        if matcher.is_stopped() or not allowed:
            break
        matcher.consume_token(rng.choice(allowed))
        if matcher.is_stopped():
            break
    if matcher.is_error():
        print(matcher.get_error())
    elif thread_time() - started > _MAX_SECONDS:
        print(f"it takes more than {_MAX_SECONDS} s to compile")


def main() -> None:
    for kind, wanted in ((resource.RLIMIT_CPU, 2), (resource.RLIMIT_DATA, _HEAP_BYTES), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(kind)[1]
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.excepthook = lambda failure: print(f"llguidance failed: {failure.exc_value}")
    thread = threading.Thread(target=_try, args=(sys.stdin.buffer.read().decode(),))
    thread.start()
    thread.join()


if __name__ == "__main__":
    main()
