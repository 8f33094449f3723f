"""GPT-2."""

from mtnlg.huggingface.families.base import Family, usual_fields, usual_names

GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    matches=lambda config: config.positions == "learned" and not config.is_encoder,
    constants={"family": "gpt"},
    fields={
        **usual_fields(vocab=50257, tied_head=True, init_std=0.02),
        "layers": ("n_layer", 12),
        "hidden": ("n_embd", 768),
        "heads": ("n_head", 12),
        "context": ("n_positions", 1024),
        "ffn": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "scale_by_head_size": ("scale_attn_weights", True),
        "scale_by_layer": ("scale_attn_by_inverse_layer_idx", False),
    },
    names={
        "embedding.tokens": "transformer.wte",
        "embedding.positions": "transformer.wpe",
        "attention_norm": "transformer.h.{}.ln_1",
        "qkv": "transformer.h.{}.attn.c_attn",
        "attention_output": "transformer.h.{}.attn.c_proj",
        "mlp_norm": "transformer.h.{}.ln_2",
        "mlp_up": "transformer.h.{}.mlp.c_fc",
        "mlp_down": "transformer.h.{}.mlp.c_proj",
        "head.norm": "transformer.ln_f",
        "head.output": "lm_head",
    },
    aliases=usual_names("layers", "hidden", "heads", "context"),
    unsupported=("add_cross_attention",),
    transposed=True,
)
