"""Phi-3 and Phi-4: a Llama with fused matrices, and longrope."""

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.families.base import Family, Fields, usual_fields
from mtnlg.huggingface.families.llama import COMMON_FIELDS, LLAMA

_ORIGINAL = "original_max_position_embeddings"


def _name_longrope(unread: Fields, _: object) -> Fields:
    """Its first models called longrope `su` or `yarn`."""
    for field in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := unread.get(field), dict):
            kind = rope.get("rope_type", rope.get("type", "default"))
            if kind not in ("default", "longrope", "su", "yarn"):
                raise MtnlgError(f"{field} of type {kind!r} does not go with phi3, which has only longrope.")
            unread[field] = rope | {"rope_type": "default" if kind == "default" else "longrope"}
    return {}


def _write(config: ModelConfig) -> Fields:
    if config.rope_scaling and config.head_size != config.hidden // config.heads:
        raise MtnlgError("transformers' phi3 has longrope only where head_size is hidden / heads.")
    return {_ORIGINAL: config.rope_scaling.original_context if config.rope_scaling else config.context}


PHI3 = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    constants=LLAMA.constants,
    fields=COMMON_FIELDS
    | usual_fields(hidden=3072, ffn=8192, context=4096, vocab=32064, window=None)
    | {"norm_eps": ("rms_norm_eps", 1e-5)},
    defaults={_ORIGINAL: 4096},
    names={**LLAMA.names, "qkv": "model.layers.{}.self_attn.qkv_proj", "mlp_up": "model.layers.{}.mlp.gate_up_proj"},
    read=_name_longrope,
    write=_write,
    partial_rope=True,
)
