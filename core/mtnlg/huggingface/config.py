"""config.json to and from `ModelConfig`. What cannot be carried over exactly is refused by name."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.encoders import write_encoder
from mtnlg.huggingface.families.base import Family
from mtnlg.huggingface.families.registry import FAMILIES, export_family
from mtnlg.huggingface.generation import GENERATION_CONFIG, generation_file, legacy_generation, with_generation
from mtnlg.huggingface.index import INDEX, WEIGHTS, stored_keys
from mtnlg.huggingface.names import tensor_mappings
from mtnlg.huggingface.pooling import cross_encoder_note, read_sentence_settings
from mtnlg.huggingface.rope import LLAMA3_FIELDS, read_rope, write_rope
from mtnlg.utils.files import read_json_object
from mtnlg.utils.validation import describe

CONFIG = "config.json"

# The first name of each kind is the one that we write.
_ACTIVATIONS = {
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"),
    "relu": ("relu",),
    "relu2": ("relu2",),
    "silu": ("silu", "swish"),
}
_TOKEN_IDS = TypeAdapter(list[int])
# Fields that change what transformers computes for any family, and the fix. It ignores those that it does not know.
_UNSUPPORTED = {
    "quantization_config": "Use the model's unquantized weights; --quantize makes them smaller as they are loaded.",
    "per_layer_config": "Use another model.",
}


def read_config(folder: Path) -> ModelConfig:
    fields = read_json_object(folder / CONFIG)
    generation = legacy_generation(fields)
    if (folder / GENERATION_CONFIG).is_file():  # Chat models list their end-of-turn tokens only here.
        generation = read_json_object(folder / GENERATION_CONFIG)
        try:
            more = _token_ids(generation, "eos_token_id")
        except MtnlgError as error:
            raise MtnlgError(f"{folder / GENERATION_CONFIG}: {error}") from error
        fields["eos_token_id"] = _as_list(fields.get("eos_token_id")) + more
    try:
        is_encoder = declared_family(fields).constants["family"] == "bert"
        config = from_fields(fields, stored_keys(folder) if is_encoder else ())
    except MtnlgError as error:
        raise MtnlgError(f"{folder / CONFIG}: {error}") from error
    return read_sentence_settings(folder, config, fields) if is_encoder else with_generation(config, generation)


def from_fields(given: dict[str, Any], keys: Collection[str] = ()) -> ModelConfig:
    """`keys`, the names of the stored tensors, tell which heads an encoder has."""
    family = declared_family(given)
    ours = {field: value for field, lookup in family.fields.items() if (value := given.get(*lookup)) is not None}
    ours |= {field: given[theirs] for field, theirs in family.aliases.items() if given.get(theirs) is not None}
    translated = {theirs for theirs, _ in family.fields.values()}
    unread = {key: value for key, value in given.items() if key not in translated}
    ours["activation"] = _activation(ours.get("activation"), family.fields["activation"][0])
    ours |= family.constants | family.read(unread, keys)
    if ours.get("positions") == "rotary":
        ours |= read_rope(unread, ours, family.partial_rope)
    if unread.get("is_causal") is False and ours["family"] != "bert":
        raise MtnlgError("is_causal is false, and only causal attention is supported. Use another model.")
    for field, fix in (_UNSUPPORTED | dict.fromkeys(family.unsupported, "Use another model.")).items():
        if unread.get(field):
            raise MtnlgError(f"the field {field} changes the model's results, and is not supported. {fix}")
    if (file := unread.get("transformers_weights")) not in (None, WEIGHTS, INDEX):
        raise MtnlgError(f"transformers_weights names {file!r}. Rename that file to {WEIGHTS}, and remove the field.")
    layer_types = unread.get("layer_types") if "window" in family.fields else None
    try:
        config = ModelConfig.model_validate(ours)
    except ValidationError as error:
        raise MtnlgError(f"{_with_their_names(describe(error), family)}.") from error
    if layer_types and layer_types != _layer_types(config):
        raise MtnlgError("this pattern of layer_types is not supported: sliding layers must follow the full ones.")
    # transformers fills in GPT-2's ids whatever the vocabulary, so ids outside it mean "none".
    bos, eos = ([i for i in _token_ids(given, f"{x}_token_id") if i in range(config.vocab)] for x in ("bos", "eos"))
    return config.model_copy(update={"bos_id": bos[0] if bos else None, "eos_ids": tuple(dict.fromkeys(eos))})


def to_fields(config: ModelConfig) -> dict[str, Any]:
    family = export_family(config)
    ours = config.model_dump() | {"activation": _ACTIVATIONS[config.activation][0]}
    eos = generation_file(config)["eos_token_id"]
    fields: dict[str, Any] = {"model_type": family.model_type, "bos_token_id": config.bos_id, "eos_token_id": eos}
    fields |= {"sentence_transformers": cross_encoder_note(config.cross_encoder)} if config.cross_encoder else {}
    architecture = family.architecture
    fields |= write_encoder(config, architecture) if config.is_encoder else {"architectures": [architecture]}
    fields |= {theirs: ours[field] for field, (theirs, _) in family.fields.items()}
    fields |= (write_rope(config) if config.positions == "rotary" else {}) | family.write(config)
    keys = [part.key for part in tensor_mappings(config)] if config.is_encoder else []
    in_own_files = config.model_dump(include={"generation", "pooling", "cross_encoder"})
    read_back = from_fields(fields, keys).model_dump() | in_own_files
    if lost := [f"{field}={value!r}" for field, value in config.model_dump().items() if read_back[field] != value]:
        raise MtnlgError(
            f"transformers' {family.model_type} model has no way to say {', '.join(lost)}. Keep it in mtnlg's format."
        )
    return fields


def declared_family(fields: dict[str, Any]) -> Family:
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise MtnlgError(f"model_type {kind!r} is not supported. Use a model of type {', '.join(FAMILIES)}.")
    return FAMILIES[kind]


def _with_their_names(message: str, family: Family) -> str:
    """Rename each `field:` and `field (value)` to what the user sees in config.json."""
    names = {ours: theirs for ours, (theirs, _) in family.fields.items()} | LLAMA3_FIELDS
    return re.sub(r"\w+(?=:| \()", lambda match: names.get(match[0], match[0]), message)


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
