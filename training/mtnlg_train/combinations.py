"""The ways of dividing the work that cannot go together. Never imports torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mtnlg.config import ModelConfig


def combination_mistakes(values: Mapping[str, Any], config: ModelConfig | None) -> Iterator[str]:
    """`values` are a recipe's keys, of which any may be missing. Each mistake names a combination that works."""
    pp, zero, interleave = (values.get(key, 1) for key in ("pp", "zero", "interleave"))
    if zero > 1 and pp > 1:
        yield (
            f"zero: stage {zero} needs each micro-batch to end before the next begins, and a pipeline overlaps them. "
            f"Use zero=1 with pp={pp}, or zero={zero} with pp=1."
        )
    if values.get("sequence_parallel") and values.get("tp") == 1:
        yield "sequence_parallel: there is one tensor rank to divide tokens among. Use tp=2 or more, or turn it off."
    if interleave > 1 and values.get("pp") == 1:
        yield f"interleave: {interleave} needs a pipeline. Use interleave=1, or pp=2 or more with zero=1."
    elif config and pp <= config.layers and pp * interleave > config.layers + 1:
        yield (
            f"interleave: pp={pp} x interleave={interleave} is {pp * interleave} stages, but {config.layers} layers "
            f"and the head fill only {config.layers + 1}. Use interleave={(config.layers + 1) // pp}."
        )
