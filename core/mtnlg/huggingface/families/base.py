"""What a model family declares. docs/adding-a-model.md has an example."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError

Fields = dict[str, Any]
# Our module: theirs, or one for each fused segment. `{}` is the layer. Experts are stacked, unless it has `{expert}`.
Names = Mapping[str, str | list[str]]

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
    "experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
}


def usual_fields(**defaults: Any) -> dict[str, tuple[str, Any]]:
    """Rows of `Family.fields` with the names that most of transformers' configs use, and these defaults."""
    return {field: (_USUAL_NAMES[field], default) for field, default in defaults.items()}


def usual_names(*fields: str) -> dict[str, str]:
    return {name: _USUAL_NAMES[name] for name in fields}


def checked(unread: Fields, name: str, kind: Any, default: Any) -> Any:
    """Their field `name`, which must be of type `kind`, or `default` if it is absent or null."""
    try:
        return default if unread.get(name) is None else TypeAdapter(kind).validate_python(unread[name])
    except ValidationError as error:
        first = error.errors()[0]
        raise MtnlgError(f"{name} holds {first['input']!r}. {first['msg']}.") from error


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str  # The transformers class that an export names. For an encoder, the prefix before its head.
    constants: Fields  # Our fields that are the same in all its models.
    fields: Mapping[str, tuple[str, Any]]  # Our field: (their field, transformers' default for it).
    names: Names
    # Whether an export tries this family first. Without it, a model that is read remembers its `model_type`.
    matches: Callable[[ModelConfig], bool] | None = None
    defaults: Fields = field(default_factory=dict)  # transformers' defaults for their fields outside `fields`.
    # For what `fields` cannot say. `read(unread, tensor_keys)` pops their fields from `unread`, and returns ours.
    read: Callable[[Fields, Collection[str]], Fields] = lambda *_: {}
    # `derive(config, unread)` returns more of our fields, which depend on the validated sizes.
    derive: Callable[[ModelConfig, Fields], Fields] = lambda *_: {}
    write: Callable[[ModelConfig], Fields] = lambda _: {}
    aliases: Mapping[str, str] = field(default_factory=dict)  # Our field: another name of theirs, which wins.
    unsupported: tuple[str, ...] = ()  # Their fields that change its results if they are set, and that we lack.
    partial_rope: bool = False  # It honours partial_rotary_factor.
    heads_divide_hidden: bool = False  # transformers demands this even of a model with its own head_dim.
    transposed: bool = False  # Its layers store matrices as [in, out].
    interleaved_qkv: bool = False  # Its fused QKV is ordered by KV head.
    # How many first rows of its position table no token uses. An export has zeros there.
    position_offset: Callable[[ModelConfig], int] = lambda _: 0
    post_norm_names: Names = field(default_factory=dict)  # The rows of `names` that differ in a post-norm model.
    other_names: Names = field(default_factory=dict)  # Rows that are read in place of `names`, where they are stored.
    renamed: Mapping[str, str] = field(default_factory=dict)  # A regex for other spellings of keys: its replacement.
    ignored: str = ""  # A regex for the keys of tensors that the text model does not use.
    wrapper: str | None = None  # The model_type of a multimodal model that has this one as its `text_config`.
