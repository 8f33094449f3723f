"""BLOOM: a GPT with ALiBi, and a norm after the embedding."""

from mtnlg.errors import MtnlgError
from mtnlg.huggingface.families.base import Family, Fields, usual_fields, usual_names


def _refuse_dropped_biases(unread: Fields, _: object) -> Fields:
    if unread.get("slow_but_exact") and unread.get("pretraining_tp") not in (None, 1):
        raise MtnlgError("slow_but_exact makes transformers leave out two biases in each layer. Set it to false.")
    return {}


BLOOM = Family(
    model_type="bloom",
    architecture="BloomForCausalLM",
    matches=lambda config: config.positions == "alibi",
    constants={"family": "gpt", "positions": "alibi", "embedding_norm": True},
    fields={
        **usual_fields(hidden=64, vocab=250880, tied_head=True, init_std=0.02),
        "layers": ("n_layer", 2),
        "heads": ("n_head", 8),
        # transformers sets no limit. Some configs keep this field of Megatron's, and all were trained at 2048.
        "context": ("seq_length", 2048),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
    },
    names={
        "embedding.tokens": "transformer.word_embeddings",
        "embedding.norm": "transformer.word_embeddings_layernorm",
        "attention_norm": "transformer.h.{}.input_layernorm",
        "qkv": "transformer.h.{}.self_attention.query_key_value",
        "attention_output": "transformer.h.{}.self_attention.dense",
        "mlp_norm": "transformer.h.{}.post_attention_layernorm",
        "mlp_up": "transformer.h.{}.mlp.dense_h_to_4h",
        "mlp_down": "transformer.h.{}.mlp.dense_4h_to_h",
        "head.norm": "transformer.ln_f",
        "head.output": "lm_head",
    },
    read=_refuse_dropped_biases,
    aliases=usual_names("layers", "heads") | {"hidden": "n_embed"},
    unsupported=("apply_residual_connection_post_layernorm",),
    interleaved_qkv=True,
)
