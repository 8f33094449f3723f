"""Gemma 3's language model, alone or from a checkpoint with a vision tower."""

from pydantic import PositiveFloat, PositiveInt

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.families.base import Family, Fields, checked, usual_fields
from mtnlg.huggingface.families.llama import ATTENTION_BIAS, COMMON_FIELDS, LLAMA, OUTPUT_NORMS, QK_NORMS
from mtnlg.huggingface.layer_types import FULL, SLIDING, read_layer_types, write_layer_types

_LOCAL_BASE = "rope_local_base_freq"


def _split_rope(unread: Fields, _: object) -> Fields:
    """Leaves the full layers' RoPE to be read as any family's is."""
    by_type = checked(unread, "rope_parameters", dict[str, dict[str, object] | None], {})
    scaling = checked(unread, "rope_scaling", dict[str, object], {})
    full = {"rope_theta": unread["rope_theta"]} | (by_type.get(FULL) or {"rope_type": "default"}) | scaling
    sliding = {"rope_theta": unread[_LOCAL_BASE]} | (by_type.get(SLIDING) or {})
    unread.update(rope_parameters=full, rope_scaling=None)
    if sliding.get("rope_type", sliding.get("type", "default")) == "default":
        return {"window_rope_theta": sliding["rope_theta"]}
    if sliding != full:
        raise MtnlgError(f"rope_parameters scales {SLIDING} in a way of its own, which is not supported.")
    return {}


def _derive(config: ModelConfig, unread: Fields) -> Fields:
    pattern = checked(unread, "sliding_window_pattern", PositiveInt, 6)
    return read_layer_types(config, unread, lambda layer: (layer + 1) % pattern) | {
        "embedding_multiplier": config.hidden**0.5,
        "attention_multiplier": checked(unread, "query_pre_attn_scalar", PositiveFloat, 256) ** -0.5,
    }


def _write(config: ModelConfig) -> Fields:
    return write_layer_types(config) | {
        _LOCAL_BASE: config.window_rope_theta or config.rope_theta,
        "query_pre_attn_scalar": round(config.attention_scale(0) ** -2),
    }


GEMMA3 = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    wrapper="gemma3",
    constants=LLAMA.constants | {"qk_norm": "head", "output_norms": True, "zero_centered_gamma": True},
    fields=COMMON_FIELDS
    | ATTENTION_BIAS
    | usual_fields(layers=26, hidden=2304, heads=8, kv_heads=4, head_size=256, ffn=9216)
    | usual_fields(context=131072, vocab=262208, window=4096, tied_head=True)
    | {"activation": ("hidden_activation", "gelu_pytorch_tanh")},
    # Its max_position_embeddings is the length after RoPE scaling, which must not extend it again.
    defaults={"rope_theta": 1e6, _LOCAL_BASE: 1e4, "max_sequence_length": 1},
    names={**LLAMA.names, **QK_NORMS, **OUTPUT_NORMS, "mlp_norm": "model.layers.{}.pre_feedforward_layernorm"},
    renamed={r"^(model\.)?language_model\.": ""},
    ignored=r"(vision_tower|multi_modal_projector)\..*",
    read=_split_rope,
    derive=_derive,
    write=_write,
    unsupported=("use_bidirectional_attention", "attn_logit_softcapping", "final_logit_softcapping"),
    heads_divide_hidden=True,
)
