"""config.json to and from `ModelConfig`. What cannot be carried over exactly is refused by name."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface import encoders
from mtnlg.huggingface.index import stored_keys
from mtnlg.huggingface.names import counterparts, is_neox
from mtnlg.huggingface.pooling import read_pooling
from mtnlg.utils.files import read_json_object
from mtnlg.utils.validation import describe

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"

# Our field: (their field, the value that transformers assumes when it is absent).
_GPT2_FIELDS: dict[str, tuple[str, Any]] = {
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
}
_LLAMA_LIKE_FIELDS: dict[str, tuple[str, Any]] = {
    "layers": ("num_hidden_layers", 32),
    "hidden": ("hidden_size", 4096),
    "heads": ("num_attention_heads", 32),
    "context": ("max_position_embeddings", 2048),
    "vocab": ("vocab_size", 32000),
    "kv_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "ffn": ("intermediate_size", 11008),
    "activation": ("hidden_act", "silu"),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tied_head": ("tie_word_embeddings", False),
    "init_std": ("initializer_range", 0.02),
}
_BERT_FIELDS: dict[str, tuple[str, Any]] = {
    "layers": ("num_hidden_layers", 12),
    "hidden": ("hidden_size", 768),
    "heads": ("num_attention_heads", 12),
    "context": ("max_position_embeddings", 512),
    "vocab": ("vocab_size", 30522),
    "segments": ("type_vocab_size", 2),
    "ffn": ("intermediate_size", 3072),
    "activation": ("hidden_act", "gelu"),
    "norm_eps": ("layer_norm_eps", 1e-12),
    "tied_head": ("tie_word_embeddings", True),
    "init_std": ("initializer_range", 0.02),
}
_FIELDS: dict[str, dict[str, tuple[str, Any]]] = {
    "bert": _BERT_FIELDS,
    "distilbert": {field: _BERT_FIELDS[field] for field in ("context", "vocab", "tied_head", "init_std")}
    | {
        "layers": ("n_layers", 6),
        "hidden": ("dim", 768),
        "heads": ("n_heads", 12),
        "ffn": ("hidden_dim", 3072),
        "activation": ("activation", "gelu"),
    },
    "megatron-bert": _BERT_FIELDS
    | {
        "layers": ("num_hidden_layers", 24),
        "hidden": ("hidden_size", 1024),
        "heads": ("num_attention_heads", 16),
        "vocab": ("vocab_size", 29056),
        "ffn": ("intermediate_size", 4096),
    },
    "gpt2": _GPT2_FIELDS,
    "gpt_neox": {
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
    "llama": _LLAMA_LIKE_FIELDS
    | {
        "qkv_bias": ("attention_bias", False),
        "output_bias": ("attention_bias", False),
        "mlp_bias": ("mlp_bias", False),
    },
    "mistral": _LLAMA_LIKE_FIELDS
    | {
        "context": ("max_position_embeddings", 131072),
        "kv_heads": ("num_key_value_heads", 8),
        "ffn": ("intermediate_size", 14336),
        "window": ("sliding_window", 4096),
    },
    "qwen2": _LLAMA_LIKE_FIELDS
    | {
        "context": ("max_position_embeddings", 32768),
        "vocab": ("vocab_size", 151936),
        "kv_heads": ("num_key_value_heads", 32),
        "ffn": ("intermediate_size", 22016),
        "window": ("sliding_window", 4096),
        "window_from_layer": ("max_window_layers", 28),
    },
}
_ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "gpt_neox": "GPTNeoXForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
}
# The first name of each kind is the one that we write.
_ACTIVATIONS = {
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"),
    "relu": ("relu",),
    "silu": ("silu", "swish"),
}
_LLAMA3_FIELDS = {
    "low_frequency_factor": "low_freq_factor",
    "high_frequency_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}
_TOKEN_IDS = TypeAdapter(list[int])
# Real configs are full of stray notes, so only an unknown field that is named like part of the network is refused.
_STRUCTURAL = re.compile(
    "rope|rotary|alibi|position|norm|bias|attn|attention|window|scal|softcap|clip|expert|activation|head|layer"
    "|embed|hidden|residual|multiplier|quantiz|auto_map"
)
_HARMLESS = re.compile(r"_.*|summary_.*|output_.*|.*drop(out)?(_prob)?|reorder_and_upcast_attn|.*attn_implementation")


def read_config(folder: Path) -> ModelConfig:
    fields = read_json_object(folder / CONFIG)
    if (folder / GENERATION_CONFIG).is_file():  # Chat models list their end-of-turn tokens only here.
        generation = read_json_object(folder / GENERATION_CONFIG)
        try:
            more = _token_ids(generation, "eos_token_id")
        except MtnlgError as error:
            raise MtnlgError(f"{folder / GENERATION_CONFIG}: {error}") from error
        fields["eos_token_id"] = _as_list(fields.get("eos_token_id")) + more
    try:
        is_encoder = fields.get("model_type") in list(encoders.CLASS_PREFIXES)
        config = from_fields(fields, stored_keys(folder) if is_encoder else ())
    except MtnlgError as error:
        raise MtnlgError(f"{folder / CONFIG}: {error}") from error
    return config.model_copy(update={"pooling": read_pooling(folder)}) if is_encoder else config


def from_fields(given: dict[str, Any], keys: Collection[str] = ()) -> ModelConfig:
    """`keys`, the names of the stored tensors, tell which heads an encoder has."""
    kind = given.get("model_type")
    if not isinstance(kind, str) or kind not in _FIELDS:
        raise MtnlgError(f"model_type {kind!r} is not supported. Use a model of type {', '.join(_FIELDS)}.")
    ours = {field: given.get(theirs, default) for field, (theirs, default) in _FIELDS[kind].items()}
    ours = {field: value for field, value in ours.items() if value is not None}
    left = {key: value for key, value in given.items() if key not in {theirs for theirs, _ in _FIELDS[kind].values()}}
    ours["family"] = "gpt" if kind in ("gpt2", "gpt_neox") else "llama"
    ours["activation"] = _activation(ours.get("activation"), _FIELDS[kind]["activation"][0])
    if kind in encoders.CLASS_PREFIXES:
        ours |= encoders.take_fields(kind, left, keys)
    elif kind != "gpt2":
        ours |= _rotary(left, ours if kind == "gpt_neox" else None)
    if kind == "qwen2":
        ours["qkv_bias"] = True
        if not left.pop("use_sliding_window", False):
            ours |= {"window": None, "window_from_layer": 0}
    if left.get("is_causal") is False and ours["family"] != "bert":
        raise MtnlgError("is_causal is false, and only causal attention is supported. Use another model.")
    layer_types = left.pop("layer_types", None)
    for key, value in left.items():
        if value and _STRUCTURAL.search(key) and not _HARMLESS.fullmatch(key):
            raise MtnlgError(
                f"the field {key} may change the model's results, and is not supported. Use another model."
            )
    try:
        config = ModelConfig.model_validate(ours)
    except ValidationError as error:
        raise MtnlgError(f"{_in_their_words(describe(error), kind)}.") from error
    if layer_types and layer_types != _layer_types(config):
        raise MtnlgError("this pattern of layer_types is not supported: sliding layers must follow the full ones.")
    # transformers fills in GPT-2's ids whatever the vocabulary, so ids outside it mean "none".
    bos, eos = ([i for i in _token_ids(given, f"{x}_token_id") if i in range(config.vocab)] for x in ("bos", "eos"))
    return config.model_copy(update={"bos_id": bos[0] if bos else None, "eos_ids": tuple(dict.fromkeys(eos))})


def to_fields(config: ModelConfig) -> dict[str, Any]:
    kind = _model_type(config)
    ours = config.model_dump() | {"activation": _ACTIVATIONS[config.activation][0]}
    fields: dict[str, Any] = {"model_type": kind}
    fields |= encoders.more_fields(config) if config.is_encoder else {"architectures": [_ARCHITECTURES[kind]]}
    fields |= {theirs: ours[field] for field, (theirs, _) in _FIELDS[kind].items()}
    eos = config.eos_ids[0] if len(config.eos_ids) == 1 else list(config.eos_ids) or None
    written: dict[str, Any] = fields | {"bos_token_id": config.bos_id, "eos_token_id": eos}
    if config.positions == "rotary":
        written |= {"rope_theta": config.rope_theta, "rope_scaling": _rope_scaling_fields(config)}
    if kind == "gpt_neox":
        written |= {"rotary_pct": rotary_share(config), "rotary_emb_base": config.rope_theta}
    if kind == "qwen2":
        written["use_sliding_window"] = config.window is not None
    keys = [part.key for part in counterparts(config)] if config.is_encoder else []
    read_back = from_fields(written, keys).model_dump() | {"pooling": ours["pooling"]}  # It has files of its own.
    if lost := [f"{field}={value!r}" for field, value in config.model_dump().items() if read_back[field] != value]:
        raise MtnlgError(f"transformers' {kind} model has no way to say {', '.join(lost)}. Keep it in mtnlg's format.")
    return written


def rotary_share(config: ModelConfig) -> float:
    """Of a head's features. Its readers round the product down, so it must not fall just short."""
    size = config.rotary_size or config.head_size
    share = size / config.head_size
    return share if int(config.head_size * share) == size else math.nextafter(share, 1)


def _in_their_words(mistakes: str, kind: str) -> str:
    """Rename each `field:` and `field (value)` to what the user sees in config.json."""
    names = {ours: theirs for ours, (theirs, _) in _FIELDS[kind].items()} | _LLAMA3_FIELDS
    return re.sub(r"\w+(?=:| \()", lambda match: names.get(match[0], match[0]), mistakes)


def _model_type(config: ModelConfig) -> str:
    if config.is_encoder:
        return encoders.model_type(config)
    if config.positions == "learned":
        return "gpt2"
    if is_neox(config):
        return "gpt_neox"
    if (config.qkv_bias and not config.output_bias) or config.window_from_layer:
        return "qwen2"
    return "llama" if config.window is None else "mistral"


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _token_ids(fields: dict[str, Any], field: str) -> list[int]:
    try:
        return _TOKEN_IDS.validate_python(_as_list(fields.get(field)))
    except ValidationError as error:
        found = error.errors()[0]["input"]
        raise MtnlgError(f"{field} holds {found!r}. Give a token's id, or a list of ids.") from error


def _activation(name: Any, field: str) -> str:
    for ours, theirs in _ACTIVATIONS.items():
        if name in theirs:
            return ours
    known = ", ".join(name for names in _ACTIVATIONS.values() for name in names)
    raise MtnlgError(f"{field} {name!r} is not supported. Use a model with one of: {known}.")


def _layer_types(config: ModelConfig) -> list[str]:
    return ["sliding_attention" if config.attention_window(i) else "full_attention" for i in range(config.layers)]


def _rotary(left: dict[str, Any], neox: dict[str, Any] | None) -> dict[str, Any]:
    """Take the rotary fields out of `left`. transformers 5 nests them all; 4 keeps the base outside.

    `neox` has the sizes of a GPT-NeoX, which has names of its own, and may turn only part of each head.
    """
    nested = [left.pop("rope_parameters", None) or {}, left.pop("rope_scaling", None) or {}]
    if not all(isinstance(fields, dict) for fields in nested):
        raise MtnlgError("rope_scaling and rope_parameters must be JSON objects.")
    rope: dict[str, Any] = {key: left.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in left}
    if neox:
        rope = {"rope_theta": left.pop("rotary_emb_base", 1e4), "partial_rotary_factor": left.pop("rotary_pct", 0.25)}
    rope |= nested[0] | nested[1]
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise MtnlgError(f"rope_scaling of type {kind!r} is not supported. Use a model with none, linear or llama3.")
    if not neox and rope.get("partial_rotary_factor") not in (None, 1):
        raise MtnlgError("a partial_rotary_factor other than 1 is not supported. Use another model.")
    known = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", *_LLAMA3_FIELDS.values()}
    if unknown := [key for key, value in rope.items() if value is not None and key not in known]:
        raise MtnlgError(f"the rotary setting {unknown[0]} is not supported. Use another model.")
    scaling = None if kind == "default" else {"kind": kind, "factor": rope.get("factor")}
    if scaling and kind == "llama3":
        scaling |= {ours: rope.get(theirs) for ours, theirs in _LLAMA3_FIELDS.items()}
    ours = {"positions": "rotary", "rope_theta": rope.get("rope_theta", 10000.0), "rope_scaling": scaling}
    return ours | ({"rotary_size": _rotary_size(rope["partial_rotary_factor"], neox)} if neox else {})


def _rotary_size(share: Any, sizes: dict[str, Any]) -> int | None:
    if not isinstance(share, int | float) or not 0 < share <= 1:
        raise MtnlgError(f"rotary_pct or partial_rotary_factor holds {share!r}. Give a number above 0, and up to 1.")
    try:
        return None if share == 1 else int(int(sizes["hidden"]) // int(sizes["heads"]) * share)
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None  # The sizes are refused by name.


def _rope_scaling_fields(config: ModelConfig) -> dict[str, Any] | None:
    scaling = config.rope_scaling
    if scaling is None:
        return None
    more = (
        {theirs: getattr(scaling, ours) for ours, theirs in _LLAMA3_FIELDS.items()} if scaling.kind == "llama3" else {}
    )
    return {"rope_type": scaling.kind, "factor": scaling.factor} | more
