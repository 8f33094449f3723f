"""How every command reads counts, reports errors and exits."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import NoReturn

from mtnlg.errors import MtnlgError


def positive_int(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def printable(text: str) -> str:
    """Escape control characters, so that text from a user's file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def run_command(name: str, body: Callable[[], int | None]) -> NoReturn:
    """Run a command's body and exit: with 1 and a plain message on a user's error, with 130 on Ctrl-C."""
    try:
        sys.exit(body() or 0)
    except (MtnlgError, OSError) as error:
        print(f"{name}: error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print(f"{name}: interrupted", file=sys.stderr)
        sys.exit(130)
