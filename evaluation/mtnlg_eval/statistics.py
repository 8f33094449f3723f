"""Standard errors."""

from __future__ import annotations

import math
from collections.abc import Sequence


def stderr(values: Sequence[float]) -> float | None:
    """Of the mean. One value has none."""
    return ratio_stderr([(value, 1) for value in values])


def ratio_stderr(pairs: Sequence[Sequence[float]]) -> float | None:
    """Of the sum of the pairs' first numbers over the sum of their second, with the pairs as the sample."""
    count = len(pairs)
    if count < 2:
        return None
    weight = sum(below for _, below in pairs)
    ratio = sum(above for above, _ in pairs) / weight
    return math.sqrt(sum((above - ratio * below) ** 2 for above, below in pairs) * count / (count - 1)) / weight
