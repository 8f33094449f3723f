"""Standard errors, and perplexity."""

from __future__ import annotations

import math
from collections.abc import Sequence

_LARGEST_EXPONENT = 700  # exp() overflows beyond about 709.


def perplexity(loss: float, error: float | None) -> tuple[float | None, float | None]:
    """With its standard error, to first order. None for a model that has diverged."""
    value = math.exp(loss) if loss < _LARGEST_EXPONENT else None
    return value, value and error and value * error


def stderr(values: Sequence[float]) -> float | None:
    """The standard error of the mean, or None for one value."""
    return ratio_stderr([(value, 1) for value in values])


def ratio_stderr(pairs: Sequence[Sequence[float]]) -> float | None:
    """The standard error of sum(numerators) / sum(denominators), with the pairs as the sample."""
    count = len(pairs)
    if count < 2:
        return None
    weight = sum(denominator for _, denominator in pairs)
    ratio = sum(numerator for numerator, _ in pairs) / weight
    squares = sum((numerator - ratio * denominator) ** 2 for numerator, denominator in pairs)
    return math.sqrt(squares * count / (count - 1)) / weight
