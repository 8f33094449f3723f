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
from mtnlg.huggingface.families.base import Family, checked
from mtnlg.huggingface.families.registry import FAMILIES, export_families
from mtnlg.huggingface.generation import GENERATION_CONFIG, generation_file, legacy_generation, with_generation
from mtnlg.huggingface.index import INDEX, WEIGHTS, stored_keys
from mtnlg.huggingface.names import tensor_mappings
from mtnlg.huggingface.pooling import cross_encoder_note, read_sentence_settings
from mtnlg.huggingface.quantization import Schemes, read_schemes, summarize
from mtnlg.huggingface.rope import LLAMA3_FIELDS, read_rope, rope_fraction, write_rope
from mtnlg.parallel.sharding import sharding_table
from mtnlg.utils.files import read_json_object
from mtnlg.utils.validation import describe
from mtnlg.weights.schemes import StoredQuantization

CONFIG = "config.json"
_TYPES = FAMILIES | {family.wrapper: family for family in FAMILIES.values() if family.wrapper}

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
_UNSUPPORTED = {"per_layer_config": "Use another model."}
# The fields of a multimodal model's config that count for its text model too.
_OUTER_FIELDS = {"bos_token_id", "eos_token_id", "tie_word_embeddings", "transformers_weights", "quantization_config"}


def read_config(folder: Path) -> ModelConfig:
    fields = _text_fields(read_json_object(folder / CONFIG))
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
    return read_sentence_settings(folder, config if is_encoder else with_generation(config, generation), fields)


def quantization_schemes(fields: dict[str, Any]) -> Schemes | None:
    return read_schemes(_text_fields(fields))


def read_quantization(folder: Path, config: ModelConfig) -> StoredQuantization | None:
    fields = read_json_object(folder / CONFIG)
    if not (schemes := quantization_schemes(fields)):
        return None
    table, mappings = sharding_table(config), tensor_mappings(config, declared_family(fields))
    return summarize(schemes, stored_keys(folder), (x.key for x in mappings if table[x.name].quantized))


def from_fields(given: dict[str, Any], keys: Collection[str] = ()) -> ModelConfig:
    """`keys`, the names of the stored tensors, tell which heads an encoder has."""
    family = declared_family(given)
    given = family.defaults | _text_fields(given)
    ours = {field: value for field, lookup in family.fields.items() if (value := given.get(*lookup)) is not None}
    ours |= {field: given[theirs] for field, theirs in family.aliases.items() if given.get(theirs) is not None}
    translated = {theirs for theirs, _ in family.fields.values()}
    unread = {key: value for key, value in given.items() if key not in translated}
    if "activation" in family.fields:
        ours["activation"] = _activation(ours.get("activation"), family.fields["activation"][0])
    ours |= {"model_type": None if family.matches else family.model_type} | family.constants | family.read(unread, keys)
    if ours.get("positions") == "rotary":
        ours |= read_rope(unread, ours, family.partial_rope)
    if unread.get("is_causal") is False and ours["family"] != "bert":
        raise MtnlgError("is_causal is false, and only causal attention is supported. Use another model.")
    for field, fix in (_UNSUPPORTED | dict.fromkeys(family.unsupported, "Use another model.")).items():
        if unread.get(field):
            raise MtnlgError(f"the field {field} changes the model's results, and is not supported. {fix}")
    read_schemes(unread)  # For its refusals.
    if (file := unread.get("transformers_weights")) not in (None, WEIGHTS, INDEX):
        raise MtnlgError(f"transformers_weights names {file!r}. Rename that file to {WEIGHTS}, and remove the field.")
    if "experts" in family.fields and not ours.get("experts"):
        raise MtnlgError(f"{family.fields['experts'][0]} must be 1 or more in a {family.model_type} model.")
    try:
        config = ModelConfig.model_validate(ours)
        config = ModelConfig.model_validate(ours | family.derive(config, unread))
    except ValidationError as error:
        raise MtnlgError(f"{_with_their_names(describe(error), family)}.") from error
    # transformers fills in GPT-2's ids whatever the vocabulary, so ids outside it mean "none".
    bos, eos = ([i for i in _token_ids(given, f"{x}_token_id") if i in range(config.vocab)] for x in ("bos", "eos"))
    return config.model_copy(update={"bos_id": bos[0] if bos else None, "eos_ids": tuple(dict.fromkeys(eos))})


def to_fields(config: ModelConfig) -> dict[str, Any]:
    """The config.json of the first type that reads back as the same model."""
    errors = []
    for family in export_families(config):
        try:
            return _fields_of(family, config)
        except MtnlgError as error:
            errors.append(error)
    raise errors[0]


def _fields_of(family: Family, config: ModelConfig) -> dict[str, Any]:
    if family.heads_divide_hidden and config.hidden % config.heads:
        raise MtnlgError(
            f"transformers' {family.model_type} model needs hidden ({config.hidden}) to be a multiple of heads "
            f"({config.heads}). Keep it in mtnlg's format."
        )
    ours = config.model_dump() | {"activation": _ACTIVATIONS[config.activation][0]}
    eos = generation_file(config)["eos_token_id"]
    fields: dict[str, Any] = {"model_type": family.model_type, "bos_token_id": config.bos_id, "eos_token_id": eos}
    fields |= {"sentence_transformers": cross_encoder_note(config.cross_encoder)} if config.cross_encoder else {}
    architecture = family.architecture
    fields |= write_encoder(config, architecture) if config.is_encoder else {"architectures": [architecture]}
    fields |= {} if config.is_encoder else {"pad_token_id": None}  # Its default may lie outside the vocabulary.
    fields |= {theirs: ours[field] for field, (theirs, _) in family.fields.items()}
    fields |= {"partial_rotary_factor": rope_fraction(config)} if family.partial_rope else {}
    fields |= (write_rope(config) if config.positions == "rotary" else {}) | family.write(config)
    keys = [part.key for part in tensor_mappings(config, family)] if config.is_encoder else []
    changed, values = config.differences(from_fields(fields, keys)), config.model_dump()
    if lost := [f"{x}={values[x]!r}" for x in changed if x not in ("generation", "pooling", "cross_encoder")]:
        raise MtnlgError(
            f"transformers' {family.model_type} model has no way to say {', '.join(lost)}. Keep it in mtnlg's format."
        )
    return fields


def declared_family(fields: dict[str, Any]) -> Family:
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in _TYPES:
        raise MtnlgError(f"model_type {kind!r} is not supported. Use a model of type {', '.join(sorted(_TYPES))}.")
    return _TYPES[kind]


def _text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Those of the text model, if `fields` are a multimodal model's."""
    family = _TYPES.get(str(fields.get("model_type")))
    if family is None or fields["model_type"] != family.wrapper:
        return fields
    outer = {name: value for name, value in fields.items() if name in _OUTER_FIELDS and value is not None}
    return {**checked(fields, "text_config", dict, {}), **outer, "model_type": family.model_type}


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
