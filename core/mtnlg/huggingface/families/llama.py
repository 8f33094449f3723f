"""Llama, and the families that keep its tensor names: Mistral and Qwen2."""

from dataclasses import replace

from mtnlg.config import ModelConfig
from mtnlg.huggingface.families.base import Family, usual_fields
from mtnlg.huggingface.layer_types import read_layer_types, write_layer_types

COMMON_FIELDS = {
    **usual_fields(layers=32, hidden=4096, heads=32, context=2048, vocab=32000, ffn=11008),
    **usual_fields(kv_heads=None, head_size=None, activation="silu", tied_head=False, init_std=0.02),
    "norm_eps": ("rms_norm_eps", 1e-6),
}
ATTENTION_BIAS = dict.fromkeys(["qkv_bias", "output_bias"], ("attention_bias", False))
# The names of parts that Llama's descendants add.
QK_NORMS = {
    "attention.query_norm": "model.layers.{}.self_attn.q_norm",
    "attention.key_norm": "model.layers.{}.self_attn.k_norm",
}
OUTPUT_NORMS = {
    "attention_output_norm": "model.layers.{}.post_attention_layernorm",
    "mlp_output_norm": "model.layers.{}.post_feedforward_layernorm",
}
FUSED_EXPERTS = {  # As transformers 5 holds them in memory, and so as many trainers save them.
    "experts.up": "model.layers.{}.mlp.experts.gate_up_proj",
    "experts.down": "model.layers.{}.mlp.experts.down_proj",
}


def _is_llama(config: ModelConfig) -> bool:
    return config.positions == "rotary" and config.gated


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    matches=_is_llama,
    constants={"family": "llama", "positions": "rotary"},
    fields=COMMON_FIELDS | ATTENTION_BIAS | {"mlp_bias": ("mlp_bias", False)},
    names={
        "embedding.tokens": "model.embed_tokens",
        "attention_norm": "model.layers.{}.input_layernorm",
        "qkv": [f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"],
        "attention_output": "model.layers.{}.self_attn.o_proj",
        "mlp_norm": "model.layers.{}.post_attention_layernorm",
        "mlp_up": ["model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"],
        "mlp_down": "model.layers.{}.mlp.down_proj",
        "head.norm": "model.norm",
        "head.output": "lm_head",
    },
    heads_divide_hidden=True,
)
MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    matches=lambda config: _is_llama(config) and config.window is not None,
    fields=COMMON_FIELDS | usual_fields(context=131072, kv_heads=8, ffn=14336, window=4096),
    derive=read_layer_types,
    heads_divide_hidden=False,
)
QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    matches=lambda x: _is_llama(x) and ((x.qkv_bias and not x.output_bias) or x.window_from_layer > 0),
    constants=LLAMA.constants | {"qkv_bias": True},
    fields=COMMON_FIELDS
    | usual_fields(context=32768, vocab=151936, kv_heads=32, ffn=22016, window=4096)
    | {"window_from_layer": ("max_window_layers", 28)},
    read=lambda unread, _: {} if unread.pop("use_sliding_window", False) else {"window": None, "window_from_layer": 0},
    derive=read_layer_types,
    write=lambda config: {"use_sliding_window": config.window is not None} | write_layer_types(config),
    heads_divide_hidden=False,
)
