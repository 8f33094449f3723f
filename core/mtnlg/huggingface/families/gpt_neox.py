"""GPT-NeoX and Pythia."""

from mtnlg.huggingface.families.base import Family, Fields
from mtnlg.huggingface.rope import rope_fraction


def _rename_rope_fields(unread: Fields, _: object) -> Fields:
    unread.update(rope_theta=unread.pop("rotary_emb_base", 1e4), partial_rotary_factor=unread.pop("rotary_pct", 0.25))
    return {}


NEOX = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    matches=lambda config: config.positions == "rotary" and not config.gated,
    constants={"family": "gpt", "positions": "rotary"},
    fields={
        "layers": ("num_hidden_layers", 44),
        "hidden": ("hidden_size", 6144),
        "heads": ("num_attention_heads", 64),
        "context": ("max_position_embeddings", 2048),
        "vocab": ("vocab_size", 50432),
        "ffn": ("intermediate_size", 24576),
        "activation": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "tied_head": ("tie_word_embeddings", False),
        "init_std": ("initializer_range", 0.02),
        "parallel_residual": ("use_parallel_residual", True),
        "qkv_bias": ("attention_bias", True),
        "output_bias": ("attention_bias", True),
    },
    names={
        "embedding.tokens": "gpt_neox.embed_in",
        "attention_norm": "gpt_neox.layers.{}.input_layernorm",
        "qkv": "gpt_neox.layers.{}.attention.query_key_value",
        "attention_output": "gpt_neox.layers.{}.attention.dense",
        "mlp_norm": "gpt_neox.layers.{}.post_attention_layernorm",
        "mlp_up": "gpt_neox.layers.{}.mlp.dense_h_to_4h",
        "mlp_down": "gpt_neox.layers.{}.mlp.dense_4h_to_h",
        "head.norm": "gpt_neox.final_layer_norm",
        "head.output": "embed_out",
    },
    read=_rename_rope_fields,
    write=lambda config: {"rotary_pct": rope_fraction(config), "rotary_emb_base": config.rope_theta},
    partial_rope=True,
    interleaved_qkv=True,
)
