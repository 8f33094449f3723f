"""What a model is: its sizes, and the parts that its family picks."""

from __future__ import annotations

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

ActivationName = Literal["gelu", "gelu_tanh", "relu", "silu"]

FAMILY_PARTS: dict[str, dict[str, Any]] = {
    "gpt": {
        "positions": "learned",
        "norm": "layernorm",
        "activation": "gelu_tanh",
        "gated": False,
        "qkv_bias": True,
        "output_bias": True,
        "mlp_bias": True,
        "tied_head": True,
    },
    "llama": {
        "positions": "rotary",
        "norm": "rmsnorm",
        "activation": "silu",
        "gated": True,
        "qkv_bias": False,
        "output_bias": False,
        "mlp_bias": False,
        "tied_head": False,
    },
}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class RopeScaling(_Strict):
    """Stretches rotary positions: every frequency (linear), or only the slow ones (llama3)."""

    kind: Literal["linear", "llama3"]
    factor: PositiveFloat
    low_frequency_factor: PositiveFloat = 1.0
    high_frequency_factor: PositiveFloat = 4.0
    original_context: PositiveInt = 8192


class ModelConfig(_Strict):
    """A complete description of a model. Fields that are left out follow from `family` and the sizes."""

    family: Literal["gpt", "llama"]
    layers: PositiveInt
    hidden: PositiveInt
    heads: PositiveInt
    context: PositiveInt
    vocab: PositiveInt
    # The defaults of this group never apply: `_fill_in` sets each from the family and the sizes.
    kv_heads: PositiveInt = 1
    head_size: PositiveInt = 1
    ffn: PositiveInt = 1
    positions: Literal["learned", "rotary"] = "learned"
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    activation: ActivationName = "gelu_tanh"
    gated: bool = False
    qkv_bias: bool = True
    output_bias: bool = True
    mlp_bias: bool = True
    tied_head: bool = True

    norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: RopeScaling | None = None
    window: PositiveInt | None = None
    window_from_layer: NonNegativeInt = 0
    scale_by_head_size: bool = True
    scale_by_layer: bool = False
    init_std: PositiveFloat = 0.02
    bos_id: NonNegativeInt | None = None
    eos_ids: tuple[NonNegativeInt, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = FAMILY_PARTS.get(str(given.get("family")), {}) | given
        try:
            hidden, heads = int(fields["hidden"]), int(fields["heads"])
        except (KeyError, TypeError, ValueError, OverflowError):
            return fields  # Field validation names the culprit.
        if hidden < 1 or heads < 1:
            return fields
        if hidden % heads and "head_size" not in fields:
            raise ValueError(f"hidden ({hidden}) must be a multiple of heads ({heads}), unless head_size is given")
        # A gated MLP has three matrices, so 8/3 keeps the parameter count of the usual 4.
        ffn = 64 * math.ceil(hidden * 8 / 3 / 64) if fields.get("gated") else 4 * hidden
        return {"kv_heads": heads, "head_size": hidden // heads, "ffn": ffn} | fields

    @model_validator(mode="after")
    def _check_sizes(self) -> ModelConfig:
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(f"rotary positions need an even head size, not {self.head_size}")
        if self.positions != "rotary" and (self.rope_scaling or self.rope_theta != 10000.0):
            raise ValueError("rope_theta and rope_scaling apply only with positions: rotary")
        return self

    def attention_scale(self, layer: int) -> float:
        scale = self.head_size**-0.5 if self.scale_by_head_size else 1.0
        return scale / (layer + 1) if self.scale_by_layer else scale

    def attention_window(self, layer: int) -> int | None:
        """How many positions a token sees in `layer`, its own included; None for all."""
        return self.window if layer >= self.window_from_layer else None
