"""GPT-NeoX and Pythia."""

from mtnlg.huggingface.families.base import Family, Fields, usual_fields, usual_names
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
        **usual_fields(layers=44, hidden=6144, heads=64, context=2048, vocab=50432, ffn=24576),
        **usual_fields(activation="gelu", tied_head=False, init_std=0.02),
        "norm_eps": ("layer_norm_eps", 1e-5),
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
    aliases=usual_names("head_size"),
    partial_rope=True,
    interleaved_qkv=True,
)
