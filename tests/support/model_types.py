"""The table of every model type: tiny random models, as transformers builds and saves them.

Within a model no two sizes are alike, and two tensor ranks divide neither its heads, its MLP nor its experts evenly.
"""

import json
from copy import deepcopy

import transformers

from support.tiny import randomize

VOCAB = 301  # That of `tiny.tokenizer`.
ORIGINAL_CONTEXT = 32  # Beyond it, longrope has other frequencies.
FULL, SLIDING = "full_attention", "sliding_attention"
# transformers' other modes have ignored some flags, and its grouped matmul refuses odd sizes.
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def row(kind, hidden, heads, kv_heads=None, ffn=None, layers=2, **fields):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_hidden_layers": layers}
    sizes |= {"num_key_value_heads": kv_heads, "intermediate_size": ffn, "max_position_embeddings": 80}
    ids = {"vocab_size": VOCAB, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return {"model_type": kind} | {name: size for name, size in sizes.items() if size} | ids | fields


def rope(kind, original=ORIGINAL_CONTEXT, **fields):
    original = {"original_max_position_embeddings": original} if kind in ("llama3", "yarn") else {}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | original | fields}


def window(size, **fields):
    return {"use_sliding_window": True, "sliding_window": size} | fields


def experts(count, per_token):
    return {"num_local_experts": count, "num_experts_per_tok": per_token}


_BIASES = {"attention_bias": True, "mlp_bias": True}
_MULTIPLIERS = {
    "embedding_multiplier": 3.5,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.17,
    "logits_scaling": 1.7,
}
_LONGROPE = rope("longrope", short_factor=[1.1, 1.3, 1.7, 2.3], long_factor=[1.9, 3.1, 4.3, 7.9]) | {
    "original_max_position_embeddings": ORIGINAL_CONTEXT,
    "partial_rotary_factor": 0.6,
}
_GEMMA = {
    "head_dim": 22,
    "query_pre_attn_scalar": 13,
    "sliding_window": 7,
    "layer_types": [SLIDING, FULL, SLIDING],
    "rope_parameters": {
        FULL: {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0},
        SLIDING: {"rope_type": "default", "rope_theta": 40.0},
    },
}
_QWEN_EXPERTS = experts(7, 4) | {"moe_intermediate_size": 19}

# These run on every back end, and in the trainer.
DECODERS = {
    "gpt2": row("gpt2", 35, 5, n_inner=71),
    "gpt_neox": row("gpt_neox", 36, 3, ffn=67, rotary_pct=0.5),
    "llama": row("llama", 42, 6, 3, 53, head_dim=10, **_BIASES, **rope("yarn", factor=2.5)),
    "mistral": row("mistral", 30, 3, 1, 59, sliding_window=5),
    "qwen2": row("qwen2", 48, 6, 3, 61, **window(9, max_window_layers=1)),
    "qwen3": row("qwen3", 37, 3, 1, 51, head_dim=14, attention_bias=True, **window(6, layer_types=[SLIDING, FULL])),
    "smollm3": row("smollm3", 60, 6, 3, 47, no_rope_layers=[0, 1], **_BIASES, **window(11)),
    "granite": row("granite", 40, 5, 1, 57, **_BIASES, **_MULTIPLIERS),
    "gemma3_text": row("gemma3_text", 25, 5, 1, 43, 3, attention_bias=True, **_GEMMA),
    "olmo2": row("olmo2", 54, 3, 1, 49, attention_bias=True),
    "phi3": row("phi3", 42, 3, 1, 55, sliding_window=19, **_LONGROPE),
    "nemotron": row("nemotron", 39, 6, 3, 63, head_dim=20, **_BIASES),
    "opt": row("opt", 33, 3, ffn_dim=65),
    "opt-post-norm": row("opt", 45, 5, ffn_dim=69, do_layer_norm_before=False, word_embed_proj_dim=23),
    "bloom": row("bloom", 63, 7, seq_length=80),
    "granitemoe": row("granitemoe", 36, 6, 3, 29, attention_bias=True, **experts(7, 4), **_MULTIPLIERS),
    "mixtral": row("mixtral", 24, 3, 1, 31, sliding_window=13, **experts(5, 2)),
    "qwen3_moe": row("qwen3_moe", 34, 5, 1, 41, 3, head_dim=12, mlp_only_layers=[1], **_QWEN_EXPERTS),
}
# Other options of those types. The model definition runs them, and they are converted.
VARIANTS = {
    "gpt2-unscaled": DECODERS["gpt2"] | {"scale_attn_weights": False, "activation_function": "gelu"},
    "gpt2-by-layer": DECODERS["gpt2"] | {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu_fast"},
    "gpt2-untied": row("gpt2", 35, 5, tie_word_embeddings=False, reorder_and_upcast_attn=True, layer_norm_epsilon=0.01),
    "gpt_neox-serial": row("gpt_neox", 36, 3, ffn=67, use_parallel_residual=False, attention_bias=False)
    | {"rotary_pct": 1.0, "rotary_emb_base": 90},
    "llama-tied": row("llama", 48, 6, 3, 53, tie_word_embeddings=True, rms_norm_eps=0.01, hidden_act="gelu")
    | rope("linear", factor=3.0),
    "llama3": row("llama", 48, 3, 1, 53, **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)),
    "mistral-no-window": DECODERS["mistral"] | {"sliding_window": None},
    "qwen2-any-layers": row("qwen2", 48, 6, 3, 61, 3, **window(9, layer_types=[SLIDING, FULL, SLIDING])),
    "olmo2-kv-heads": row("olmo2", 60, 6, 3, 49),
    "phi3-4k": row("phi3", 42, 3, 3, 55),
    "opt-no-biases": DECODERS["opt"] | {"enable_bias": False, "word_embed_proj_dim": 21, "tie_word_embeddings": False},
    "qwen3_moe-renormalized": row("qwen3_moe", 40, 5, 1, 41, 3, norm_topk_prob=True, decoder_sparse_step=2)
    | _QWEN_EXPERTS
    | window(6),
}
ENCODERS = {
    "bert": row("bert", 39, 3, ffn=53),
    "megatron-bert": row("megatron-bert", 35, 5, ffn=59),
    "distilbert": row("distilbert", 33, 3, hidden_dim=61),
    "roberta": row("roberta", 45, 5, ffn=67, pad_token_id=1, type_vocab_size=1),
    "xlm-roberta": row("xlm-roberta", 51, 3, ffn=43, pad_token_id=1, layer_norm_eps=1e-5),
    "mpnet": row("mpnet", 55, 5, ffn=47, layers=3, pad_token_id=1),
}
EMBEDDERS = {"qwen3-embedding": "qwen3", "phi3-embedding": "phi3"}  # Rows of DECODERS, as sentence-transformers'.


def save_decoder(folder, name, **options):
    """Save a row's model with no tokenizer, and return it, in eager mode. `options` go to save_pretrained."""
    config = transformers.AutoConfig.for_model(**deepcopy((DECODERS | VARIANTS)[name]))
    model = randomize(transformers.AutoModelForCausalLM.from_config(config, **EAGER))
    model.save_pretrained(folder, **options)
    return model


def save_encoder(folder, name, head, **fields):
    """Likewise. `head` ends the class's name, as in `ForMaskedLM`."""
    config = transformers.AutoConfig.for_model(**ENCODERS[name] | fields, attn_implementation="eager")
    model = randomize(getattr(transformers, type(config).__name__.removesuffix("Config") + head)(config))
    model.save_pretrained(folder)
    return model


def save_embedder(folder, name, **pooling):
    """A decoder laid out as Qwen3-Embedding is: with no LM head, and no prefix on its keys."""
    config = transformers.AutoConfig.for_model(**deepcopy(DECODERS[name]))
    model = randomize(transformers.AutoModel.from_config(config, **EAGER))
    model.save_pretrained(folder)
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "type": f"sentence_transformers.models.{kind}", "path": path}
            for index, (kind, path) in enumerate(kinds.items())
        ],
        "config_sentence_transformers.json": {"prompts": {"query": "Instruct: find it\nQuery:", "document": ""}},
        "1_Pooling/config.json": {"word_embedding_dimension": config.hidden_size}
        | (pooling or {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}),
    }
    (folder / "1_Pooling").mkdir()
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return model
