"""RoPE settings in config.json, in both directions."""

import math
from typing import Any

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError

LLAMA3_FIELDS = {
    "low_frequency_factor": "low_freq_factor",
    "high_frequency_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}


def read_rope(unread: dict[str, Any], ours: dict[str, Any], allow_partial: bool) -> dict[str, Any]:
    """Pop the RoPE fields from `unread`. transformers 5 nests them all; 4 keeps the base outside."""
    nested = [unread.pop("rope_parameters", None) or {}, unread.pop("rope_scaling", None) or {}]
    if not all(isinstance(fields, dict) for fields in nested):
        raise MtnlgError("rope_scaling and rope_parameters must be JSON objects.")
    rope: dict[str, Any] = {key: unread.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in unread}
    rope |= nested[0] | nested[1]
    kind, fraction = rope.get("rope_type", rope.get("type", "default")), rope.get("partial_rotary_factor", 1)
    if kind not in ("default", "linear", "llama3"):
        raise MtnlgError(f"rope_scaling of type {kind!r} is not supported. Use a model with none, linear or llama3.")
    if not allow_partial and fraction not in (None, 1):
        raise MtnlgError("a partial_rotary_factor other than 1 is not supported. Use another model.")
    known = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", *LLAMA3_FIELDS.values()}
    if unknown := [key for key, value in rope.items() if value is not None and key not in known]:
        raise MtnlgError(f"the RoPE setting {unknown[0]} is not supported. Use another model.")
    scaling = None if kind == "default" else {"kind": kind, "factor": rope.get("factor")}
    if scaling and kind == "llama3":
        scaling |= {field: rope.get(theirs) for field, theirs in LLAMA3_FIELDS.items()}
    size = _rotary_size(fraction, ours) if allow_partial else None
    return {"rope_theta": rope.get("rope_theta", 10000.0), "rope_scaling": scaling, "rotary_size": size}


def write_rope(config: ModelConfig) -> dict[str, Any]:
    fields = None
    if scaling := config.rope_scaling:
        names = LLAMA3_FIELDS if scaling.kind == "llama3" else {}
        fields = {"rope_type": scaling.kind, "factor": scaling.factor}
        fields |= {theirs: getattr(scaling, ours) for ours, theirs in names.items()}
    return {"rope_theta": config.rope_theta, "rope_scaling": fields}


def rope_fraction(config: ModelConfig) -> float:
    """The fraction of a head that RoPE covers. Readers round `head_size * fraction` down, so it must not fall short."""
    size = config.rotary_size or config.head_size
    fraction = size / config.head_size
    return fraction if int(config.head_size * fraction) == size else math.nextafter(fraction, 1)


def _rotary_size(fraction: Any, sizes: dict[str, Any]) -> int | None:
    if not isinstance(fraction, int | float) or not 0 < fraction <= 1:
        raise MtnlgError(f"rotary_pct or partial_rotary_factor holds {fraction!r}. Give a number above 0, up to 1.")
    try:
        return None if fraction == 1 else int(int(sizes["hidden"]) // int(sizes["heads"]) * fraction)
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None  # ModelConfig refuses the bad size by name.
