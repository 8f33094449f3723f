"""GPT-2."""

from mtnlg.huggingface.families.base import Family

GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    matches=lambda config: config.positions == "learned" and not config.is_encoder,
    constants={"family": "gpt"},
    fields={
        "layers": ("n_layer", 12),
        "hidden": ("n_embd", 768),
        "heads": ("n_head", 12),
        "context": ("n_positions", 1024),
        "vocab": ("vocab_size", 50257),
        "ffn": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tied_head": ("tie_word_embeddings", True),
        "scale_by_head_size": ("scale_attn_weights", True),
        "scale_by_layer": ("scale_attn_by_inverse_layer_idx", False),
        "init_std": ("initializer_range", 0.02),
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
    transposed=True,
)
