"""Megatron's names for our modules, in each of its versions."""

from __future__ import annotations

import re

from mtnlg.errors import MtnlgError

HEAD_REPLICA = ("word_embeddings_for_head", "weight")  # The tied embedding, on the last stage.

_EMBEDDING, _ENCODER = ("language_model", "embedding"), ("language_model", "encoder")
# What we write: the path of nested dicts, and the prefix of the key in the last.
_PATHS: dict[str, tuple[tuple[str, ...], str]] = {
    "embedding.tokens": ((*_EMBEDDING, "word_embeddings"), ""),
    "embedding.positions": ((*_EMBEDDING, "position_embeddings"), ""),
    "embedding.segments": ((*_EMBEDDING, "tokentype_embeddings"), ""),
    "attention_norm": (_ENCODER, "input_layernorm."),
    "qkv": (_ENCODER, "self_attention.query_key_value."),
    "attention_output": (_ENCODER, "self_attention.dense."),
    "mlp_norm": (_ENCODER, "post_attention_layernorm."),
    "mlp_up": (_ENCODER, "mlp.dense_h_to_4h."),
    "mlp_down": (_ENCODER, "mlp.dense_4h_to_h."),
    "head.norm": (_ENCODER, "final_layernorm."),
    "head.output": (("language_model", "output_layer"), ""),
    "head.transform": (("lm_head",), "dense."),
    "head.transform_norm": (("lm_head",), "layernorm."),
    "head.pooler": (("language_model", "pooler"), "dense."),
    "head.pair": (("binary_head",), ""),
    "head.classify": (("classification_head",), ""),
}
# What we also read: older and newer names, Megatron-Core's with and without Transformer Engine, and DeepSpeed's.
_OTHER_NAMES = {
    "embedding.tokens": ("word_embeddings_for_head.",),
    "attention_norm": ("input_norm.", "self_attention.linear_qkv.layer_norm_"),
    "qkv": ("attention.query_key_value.", "self_attention.linear_qkv."),
    "attention_output": ("attention.dense.", "self_attention.linear_proj."),
    "mlp_norm": ("post_attention_norm.", "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
    "mlp_up": ("mlp.linear_fc1.",),
    "mlp_down": ("mlp.linear_fc2.",),
    "head.norm": ("final_norm.",),
    "head.output": ("lm_head.",),
    "head.transform_norm": ("lm_head.norm.", "lm_head.layer_norm."),
}
_KEY = re.compile(
    r"(?:module\.)*(?:language_model\.)?(?:(?:embedding|encoder|decoder|transformer)\.)?"
    r"(?:layers\.(?P<layer>[0-9]{1,9})\.)?(?P<start>.*?)(?P<kind>weight|bias)"
)
_MODULES = {start: module for module, starts in _OTHER_NAMES.items() for start in starts} | {
    match["start"]: module
    for module, (path, start) in _PATHS.items()
    if (match := _KEY.fullmatch(".".join((*path, f"{start}weight"))))
}
_NOT_WEIGHTS = re.compile(r"(.*\.)?(_extra_state|inv_freq)(\..*)?")


def holds_no_weights(key: str) -> bool:
    """Transformer Engine's extra state, and RoPE frequencies."""
    return _NOT_WEIGHTS.fullmatch(key) is not None


def our_name(key: str) -> tuple[str, int | None] | None:
    """The parameter and, for one within a layer, the layer as the file counts it. None for an unknown key."""
    if (match := _KEY.fullmatch(key)) is None or (module := _MODULES.get(match["start"])) is None:
        return None
    if ("." in module) == bool(match["layer"]):
        return None
    return f"{module}.{match['kind']}", int(match["layer"]) if match["layer"] else None


def their_path(name: str, first_layer: int) -> tuple[str, ...]:
    """The keys that lead to a parameter. Each stage counts its layers from 0."""
    module, _, kind = name.rpartition(".")
    if name == "head.output.bias":
        return "lm_head", kind
    layer = ""
    if module.startswith("blocks."):
        _, number, module = module.split(".")
        layer = f"layers.{int(number) - first_layer}."
    if module not in _PATHS:
        raise MtnlgError(f"Megatron has no place for {name}. Keep the model in mtnlg's format, or use --to hf.")
    path, start = _PATHS[module]
    return *path, f"{layer}{start}{kind}"
