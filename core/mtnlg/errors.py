"""The error that users see, and the wording that its messages share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class MtnlgError(Exception):
    """An error that the user can fix. The message names the cause and the fix; commands print no traceback."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
