"""Keeps an item out of its own shots."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from itertools import islice

from mtnlg.errors import MtnlgError
from mtnlg_data.tables import Row


def without_item(item: Row, drawn: Sequence[Row], pool: Sequence[Row], asks: Callable[[Row], object]) -> list[Row]:
    """The shots that were drawn, with another from the pool for each that asks what the item asks."""
    if not drawn:
        return []
    own = asks(item)
    kept = [shot for shot in drawn if asks(shot) != own]
    if missing := len(drawn) - len(kept):
        shuffled = (pool[at] for at in random.Random(repr(own)).sample(range(len(pool)), len(pool)))
        kept += list(islice((shot for shot in shuffled if shot not in kept and asks(shot) != own), missing))
    if len(kept) < len(drawn):
        raise MtnlgError("Too few examples differ from the item that they would precede. Use a smaller --shots.")
    return kept
