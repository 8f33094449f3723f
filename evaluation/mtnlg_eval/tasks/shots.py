"""Keeps an item out of its own shots."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from itertools import islice

from mtnlg.errors import MtnlgError
from mtnlg_data.tables import Row


def without_item(item: Row, sampled: Sequence[Row], pool: Sequence[Row], key: Callable[[Row], object]) -> list[Row]:
    """The sampled shots. Each whose `key` equals the item's is replaced from the pool."""
    if not sampled:
        return []
    own = key(item)
    kept = [shot for shot in sampled if key(shot) != own]
    if missing := len(sampled) - len(kept):
        shuffled = (pool[at] for at in random.Random(repr(own)).sample(range(len(pool)), len(pool)))
        kept += list(islice((shot for shot in shuffled if shot not in kept and key(shot) != own), missing))
    if len(kept) < len(sampled):
        raise MtnlgError("Too few examples differ from the item that they would precede. Use a smaller --shots.")
    return kept
