"""What a model family declares. docs/adding-a-model.md has an example."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from mtnlg.config import ModelConfig

Fields = dict[str, Any]

_USUAL_NAMES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "context": "max_position_embeddings",
    "window": "sliding_window",
    "vocab": "vocab_size",
    "ffn": "intermediate_size",
    "activation": "hidden_act",
    "tied_head": "tie_word_embeddings",
    "init_std": "initializer_range",
}


def usual_fields(**defaults: Any) -> dict[str, tuple[str, Any]]:
    """Rows of `Family.fields` with the names that most of transformers' configs use, and these defaults."""
    return {field: (_USUAL_NAMES[field], default) for field, default in defaults.items()}


def usual_names(*fields: str) -> dict[str, str]:
    return {name: _USUAL_NAMES[name] for name in fields}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str  # The transformers class that an export names. For an encoder, the prefix before its head.
    constants: Fields  # Our fields that are the same in all its models.
    fields: Mapping[str, tuple[str, Any]]  # Our field: (their field, transformers' default for it).
    names: Mapping[str, str | list[str]]  # Our module: theirs, or one for each fused segment. `{}` is the layer.
    matches: Callable[[ModelConfig], bool] = lambda _: False  # Whether a model is exported as this family.
    # For what `fields` cannot say. `read(unread, tensor_keys)` pops their fields from `unread`, and returns ours.
    read: Callable[[Fields, Collection[str]], Fields] = lambda *_: {}
    write: Callable[[ModelConfig], Fields] = lambda _: {}
    aliases: Mapping[str, str] = field(default_factory=dict)  # Our field: another name of theirs, which wins.
    unsupported: tuple[str, ...] = ()  # Their fields that change its results if they are set, and that we lack.
    partial_rope: bool = False  # It honours partial_rotary_factor.
    transposed: bool = False  # Its layers store matrices as [in, out].
    interleaved_qkv: bool = False  # Its fused QKV is ordered by KV head.
