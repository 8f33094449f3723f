"""Shows how far a long job has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LOG_LINES = 10
_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Report on stderr: one line that is redrawn on a terminal, and an occasional line in a log."""
    on_terminal = sys.stderr.isatty()
    started = last_logged = time.monotonic()

    def report(status: str) -> None:
        nonlocal last_logged
        now = time.monotonic()
        line = f"{status}, {now - started:.0f} s"
        if on_terminal:
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
        elif now - last_logged >= _SECONDS_BETWEEN_LOG_LINES:
            print(line, file=sys.stderr, flush=True)
            last_logged = now

    try:
        yield report
    finally:
        if on_terminal:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


@contextmanager
def tokenizing_progress() -> Iterator[Callable[[int, int], None]]:
    with progress_line() as report:
        yield lambda documents, tokens: report(f"Tokenizing: {documents:,} documents, {tokens:,} tokens")
