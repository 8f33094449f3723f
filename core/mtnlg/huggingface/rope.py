"""RoPE settings in config.json, in both directions."""

import math
from contextlib import suppress
from typing import Any

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError

LLAMA3_FIELDS = {
    "low_frequency_factor": "low_freq_factor",
    "high_frequency_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}
_ORIGINAL = LLAMA3_FIELDS["original_context"]
_YARN_FIELDS = LLAMA3_FIELDS | {
    "low_frequency_factor": "beta_slow",
    "high_frequency_factor": "beta_fast",
    "attention_factor": "attention_factor",
}
_SCALING_FIELDS: dict[str, dict[str, str]] = {
    "linear": {},
    "dynamic": {},
    "llama3": LLAMA3_FIELDS,
    "yarn": _YARN_FIELDS,
    "longrope": {
        "original_context": _ORIGINAL,
        "attention_factor": "attention_factor",
        "short_factors": "short_factor",
        "long_factors": "long_factor",
    },
}
_SCALED_CONTEXT = "max_sequence_length"  # Vicuna's name. transformers sets no limit, and ignores it.


def read_rope(unread: dict[str, Any], ours: dict[str, Any], allow_partial: bool) -> dict[str, Any]:
    """transformers 5 nests all the RoPE fields; 4 keeps the base outside."""
    nested = unread.get("rope_scaling") or unread.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise MtnlgError("rope_scaling and rope_parameters must be JSON objects.")
    if by_layer := [key for key, value in nested.items() if isinstance(value, dict)]:
        raise MtnlgError(f"the RoPE setting {by_layer[0]} is not supported. Use another model.")
    rope: dict[str, Any] = {key: unread.get(key) for key in ("rope_theta", "partial_rotary_factor")} | nested
    rope[_ORIGINAL] = unread.get(_ORIGINAL) or rope.get(_ORIGINAL) or ours.get("context")
    rope = {key: value for key, value in rope.items() if value is not None}
    kind, fraction = rope.get("rope_type", rope.get("type", "default")), rope.get("partial_rotary_factor", 1)
    if kind not in ("default", *_SCALING_FIELDS):
        raise MtnlgError(
            f"rope_scaling of type {kind!r} is not supported. Use a model with none, {', '.join(_SCALING_FIELDS)}."
        )
    size = _rotary_size(fraction, ours) if allow_partial else None
    found = {"rope_theta": rope.get("rope_theta", 10000.0), "rope_scaling": None, "rotary_size": size}
    if kind == "default":
        return found
    if not allow_partial and fraction != 1:  # Without scaling, these families ignore it.
        raise MtnlgError("a partial_rotary_factor other than 1 is not supported. Use another model.")
    with suppress(KeyError, TypeError, ValueError, ArithmeticError):  # ModelConfig refuses a bad value by name.
        rope = _yarn_defaults(rope, ours["context"]) | rope if kind == "yarn" else rope
        rope = _longrope_defaults(rope, ours["context"]) | rope if kind == "longrope" else rope
        # max_position_embeddings may be the length from before scaling.
        if kind in ("linear", "yarn"):
            scaled = unread.get(_SCALED_CONTEXT) or int(rope[_ORIGINAL]) * float(rope["factor"])
            found["context"] = max(ours["context"], int(scaled))
    scaling = {field: rope.get(theirs) for field, theirs in _SCALING_FIELDS[kind].items()}
    return found | {"rope_scaling": {"kind": kind, "factor": rope.get("factor")} | scaling}


def write_rope(config: ModelConfig) -> dict[str, Any]:
    if (scaling := config.rope_scaling) is None:
        return {"rope_theta": config.rope_theta, "rope_scaling": None}
    fields = {"rope_type": scaling.kind, "factor": scaling.factor}
    values = scaling.model_dump(mode="json")
    fields |= {theirs: values[ours] for ours, theirs in _SCALING_FIELDS[scaling.kind].items()}
    return {"rope_theta": config.rope_theta, "rope_scaling": fields, _SCALED_CONTEXT: config.context}


def _yarn_defaults(rope: dict[str, Any], context: int) -> dict[str, Any]:
    if not rope.get("truncate", True):
        raise MtnlgError("the RoPE setting truncate is false, which is not supported. Use another model.")
    factor = rope.get("factor", context / rope[_ORIGINAL])
    weights = (rope["mscale"], rope["mscale_all_dim"]) if rope.get("mscale") and rope.get("mscale_all_dim") else (1, 0)
    above, below = (0.1 * weight * math.log(max(factor, 1)) + 1 for weight in weights)
    return {"factor": factor, "beta_slow": 1, "beta_fast": 32, "attention_factor": above / below}


def _longrope_defaults(rope: dict[str, Any], context: int) -> dict[str, Any]:
    factor = rope.get("factor", context / rope[_ORIGINAL])
    return {"factor": factor, "attention_factor": math.sqrt(1 + math.log(max(factor, 1)) / math.log(rope[_ORIGINAL]))}


def rope_fraction(config: ModelConfig) -> float:
    """The fraction of a head that RoPE covers. Readers round `head_size * fraction` down, so it must not fall short."""
    size = config.rotary_size or config.head_size
    fraction = size / config.head_size
    return fraction if int(config.head_size * fraction) == size else math.nextafter(fraction, 1)


def _rotary_size(fraction: Any, sizes: dict[str, Any]) -> int | None:
    if not isinstance(fraction, int | float) or not 0 < fraction <= 1:
        raise MtnlgError(f"rotary_pct or partial_rotary_factor holds {fraction!r}. Give a number above 0, up to 1.")
    try:
        head_size = int(sizes.get("head_size") or int(sizes["hidden"]) // int(sizes["heads"]))
        return None if fraction == 1 else int(head_size * fraction)
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None  # ModelConfig refuses the bad size by name.
