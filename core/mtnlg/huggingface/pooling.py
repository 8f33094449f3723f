"""sentence-transformers' files, which say how a text becomes an embedding or a cross-encoder's score."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError

from mtnlg.config import CrossEncoder, ModelConfig, Pooling
from mtnlg.errors import MtnlgError
from mtnlg.utils.files import read_json, read_json_object, read_optional_object
from mtnlg.utils.validation import describe

MODULES, MODEL_SETTINGS, POOLING = "modules.json", "config_sentence_transformers.json", "1_Pooling/config.json"
SETTINGS = "sentence_bert_config.json"
_ANY_SETTINGS = (SETTINGS, *(f"sentence_{x}_config.json" for x in ("roberta", "distilbert", "xlm-roberta")))

# Our name: (its name, its flag in older versions, which concatenate them in this order).
_MODES = {
    "cls": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "weighted_mean": ("weightedmean", "pooling_mode_weightedmean_tokens"),
    "last_token": ("lasttoken", "pooling_mode_lasttoken"),
}
_ACTIVATIONS = {
    "identity": "torch.nn.modules.linear.Identity",
    "sigmoid": "torch.nn.modules.activation.Sigmoid",
    "tanh": "torch.nn.modules.activation.Tanh",
}
_DENSE_FIELDS = ("in_features", "out_features", "bias", "activation_function")
# Settings of the Transformer module, and the values that leave its results as we compute them.
_USUAL: dict[str, tuple[Any, ...]] = {
    "transformer_task": ("feature-extraction", "sequence-classification"),
    "module_output_name": ("token_embeddings", "scores"),
    "modality_config.text.method": ("forward",),
    "modality_config.text.method_output_name": ("last_hidden_state", "logits"),
    "processing_kwargs.truncation": (True, "longest_first"),
    "processing_kwargs.add_special_tokens": (True,),
    "processor_kwargs.padding_side": ("right",),
    "processor_kwargs.truncation_side": ("left", "right"),
}
_LENGTHS = ("processing_kwargs.max_length", "processor_kwargs.model_max_length", "max_seq_length")  # The first wins.
_READ_OR_HARMLESS = {*_LENGTHS, "do_lower_case", "unpad_inputs", "backend", "cache_dir", "padding", "use_fast"}
_READ_OR_HARMLESS |= {"pad_to_multiple_of", "trust_remote_code", "attn_implementation", "dtype", "torch_dtype"}
_SYNONYMS = {"tokenizer_args": "processor_kwargs", "processing_kwargs.text": "processing_kwargs"}
_SYNONYMS |= {"processing_kwargs.common": "processing_kwargs"}
_THEIR_NAMES = {"max_tokens": "max_seq_length", "default_prompt": "default_prompt_name", "dimensions": "truncate_dim"}


def transformer_folder(root: Path) -> Path:
    """Older versions save the transformers model in a folder of its own, such as 0_Transformer."""
    return next((root / path for _, path in _modules(root)), root)


def dense_folders(folder: Path) -> list[Path]:
    """Of the model whose config.json is in `folder`."""
    return [_root(folder) / path for kind, path in _modules(_root(folder)) if kind == "Dense"]


def dense_path(layer: int) -> str:
    """In an export."""
    return f"{layer + 2}_Dense"


def module_files(root: Path) -> list[str]:
    """Those that `read_sentence_settings` reads, given modules.json."""
    paths = [PurePosixPath(path) for _, path in _modules(root)]
    settings = [str(path / name) for path in paths[:1] for name in _ANY_SETTINGS]
    return [MODEL_SETTINGS, *settings, *(str(path / "config.json") for path in paths[1:])] if paths else []


def read_sentence_settings(folder: Path, config: ModelConfig, fields: dict[str, Any]) -> ModelConfig:
    """`config` with its `pooling` or `cross_encoder`. `fields` are those of the config.json in `folder`."""
    root = _root(folder)
    modules = [(kind, path) for kind, path in _modules(root) if kind != "Dropout"]
    kinds = [kind for kind, _ in modules]
    if not config.is_encoder and "Pooling" not in kinds:  # It generates, whatever else the library does with it.
        return config
    if not config.is_encoder and isinstance(classes := fields.get("auto_map"), dict) and "AutoModel" in classes:
        raise MtnlgError(f"{folder}: auto_map defines its embeddings in code, which is never run. Use another model.")
    model = read_optional_object(root / MODEL_SETTINGS) if modules else {}
    if kinds and not re.fullmatch("Transformer( Pooling( Dense)*( Normalize)?)?", " ".join(kinds)):
        raise MtnlgError(
            f"{root / MODULES} lists {', '.join(kinds)}, and only Transformer, Pooling, Dense and Normalize are "
            "supported, in that order. Use another model."
        )
    if (kind := model.get("model_type", "SentenceTransformer")) not in ("SentenceTransformer", "CrossEncoder"):
        raise MtnlgError(f"{root / MODEL_SETTINGS}: model_type {kind!r} is not supported. Use another model.")
    try:
        if "Pooling" in kinds:
            ours = _text_settings(folder, model, config) | _pooling(root, modules[1:])
            ours |= {"dimensions": model.get("truncate_dim"), "similarity": model.get("similarity_fn_name")}
            config = ModelConfig.model_validate(config.model_dump() | {"pooling": Pooling.model_validate(ours)})
        notes = {"sentence_transformers", "sbert_ce_default_activation_function"} & fields.keys()
        if "classify" in config.tasks and (kind == "CrossEncoder" or notes):
            ours = _text_settings(folder, model, config)
            ours["activation"] = _activation(folder, _score_function(model, fields, len(config.labels)))
            config = config.model_copy(update={"cross_encoder": CrossEncoder.model_validate(ours)})
    except ValidationError as error:
        name, colon, rest = describe(error, 1).partition(":")
        where = f"{root}: sentence-transformers' {_THEIR_NAMES.get(name, name)}"
        raise MtnlgError(f"{where}{colon}{rest}. Correct it.") from error
    return config


def sentence_files(config: ModelConfig) -> dict[str, Any]:
    """The JSON of each file, by its path in the folder."""
    if (text := config.pooling or config.cross_encoder) is None:
        return {}
    # Stated in full, so that the tokenizer's own settings cannot show through.
    side = "left" if text.truncate_left else "right"
    tokenizer = {"model_max_length": text.max_tokens or config.context, "truncation_side": side}
    settings: dict[str, Any] = {"max_seq_length": text.max_tokens, "do_lower_case": text.lowercase}
    settings["tokenizer_args"] = tokenizer
    model: dict[str, Any] = {"prompts": dict(text.prompts), "default_prompt_name": text.default_prompt}
    paths, files = [""], {SETTINGS: settings, MODEL_SETTINGS: model}
    if isinstance(text, Pooling):
        paths += ["1_Pooling", *map(dense_path, range(len(text.dense)))]
        paths += [f"{len(paths)}_Normalize"] * text.normalize
        for layer, (dense, inputs) in enumerate(zip(text.dense, text.sizes(config.hidden), strict=False)):
            files[f"{dense_path(layer)}/config.json"] = {
                "in_features": inputs,
                "out_features": dense.outputs,
                "bias": dense.bias,
                "activation_function": _ACTIVATIONS[dense.activation],
            }
        model |= {"truncate_dim": text.dimensions, "similarity_fn_name": text.similarity}
        modes: dict[str, Any] = {flag: mode in text.modes for mode, (_, flag) in _MODES.items()}
        if list(text.modes) != [mode for mode in _MODES if mode in text.modes]:
            modes = {"pooling_mode": [_MODES[mode][0] for mode in text.modes]}
        files[POOLING] = {"word_embedding_dimension": config.hidden, "include_prompt": text.include_prompt} | modes
    else:
        model |= {"model_type": "CrossEncoder", **cross_encoder_note(text)}
        settings |= {"transformer_task": "sequence-classification", "module_output_name": "scores"}
        settings |= {"modality_config": {"text": {"method": "forward", "method_output_name": "logits"}}}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, path in enumerate(paths)
        for kind in [path.partition("_")[2] or "Transformer"]
    ]
    return {MODULES: modules, **files}


def cross_encoder_note(settings: CrossEncoder) -> dict[str, str]:
    return {"activation_fn": _ACTIVATIONS[settings.activation]}


def _root(folder: Path) -> Path:
    """The inverse of `transformer_folder`."""
    is_module = folder.name[:1].isdigit() and not (folder / MODULES).is_file()
    return folder.parent if is_module and transformer_folder(folder.parent) == folder else folder


def _modules(root: Path) -> list[tuple[str, str]]:
    """Each one's class and folder. A class of another library keeps its full name."""
    modules = read_json(root / MODULES) if (root / MODULES).is_file() else []
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise MtnlgError(f"{root / MODULES} must hold a list of objects. Copy it again.")
    found = [(str(module.get("type")), str(module.get("path", ""))) for module in modules]
    if any(path.startswith("/") or ".." in path.split("/") for _, path in found):
        raise MtnlgError(f"{root / MODULES} names a path outside the model's folder. Copy it again.")
    return [(x.rpartition(".")[2] if x.startswith("sentence_transformers.") else x, path) for x, path in found]


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in settings.items():
        name = _SYNONYMS.get(prefix + key, prefix + key)
        found |= _flat(value, f"{name}.") if isinstance(value, dict) else {} if value is None else {name: value}
    return found


def _text_settings(folder: Path, model: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    path = next(filter(Path.is_file, map(folder.joinpath, _ANY_SETTINGS)), folder / SETTINGS)
    settings, tokenizer = _flat(read_optional_object(path)), read_optional_object(folder / "tokenizer_config.json")
    if not config.is_encoder:  # A decoder's batches are padded on either side.
        settings.pop("processor_kwargs.padding_side", None)
    for name, value in settings.items():
        if not ({name, name.rpartition(".")[2]} & _READ_OR_HARMLESS or value in _USUAL.get(name, ())):
            raise MtnlgError(f"{path} sets {name} to {value!r}, which is not supported. Use another model.")
    limit = next((settings[name] for name in _LENGTHS if name in settings), None)
    limit = tokenizer.get("model_max_length", tokenizer.get("max_len")) if limit is None else limit
    if limit != settings.get("max_seq_length") and isinstance(limit, int | float) and limit >= config.context:
        limit = None  # A tokenizer without a limit stores a huge number.
    side = settings.get("processor_kwargs.truncation_side", tokenizer.get("truncation_side"))
    prompts = model.get("prompts") or {}
    return {
        "max_tokens": limit,
        "truncate_left": side == "left",
        "lowercase": settings.get("do_lower_case", False),
        "prompts": sorted((name, text or "") for name, text in prompts.items()) if type(prompts) is dict else prompts,
        "default_prompt": model.get("default_prompt_name"),
    }


def _pooling(root: Path, modules: list[tuple[str, str]]) -> dict[str, Any]:
    """From the Pooling module and those after it."""
    files = [(kind, root / folder / "config.json") for kind, folder in modules]
    if lost := [path for kind, path in files if kind != "Normalize" and not path.is_file()]:
        raise MtnlgError(f"{lost[0]} is missing, and {MODULES} calls for it. Copy the model again.")
    path = files[0][1]
    fields, ours = read_json_object(path), {theirs: mode for mode, names in _MODES.items() for theirs in names}
    flags = [flag for _, flag in _MODES.values() if fields.get(flag)]
    flags += [key for key, on in fields.items() if on and key.startswith("pooling_mode_") and key not in ours]
    named = fields.get("pooling_mode") or flags or "mean"
    modes = [str(name) for name in named] if isinstance(named, list) else [str(named)]
    if unknown := [mode for mode in modes if mode not in ours]:
        raise MtnlgError(f"{path} asks for {unknown[0]}. Use a model that pools by {', '.join(_MODES)}.")
    dense = []
    for kind, path in files[1:]:
        given = read_optional_object(path)
        if odd := [key for key, x in given.items() if x and x != "sentence_embedding" and key not in _DENSE_FIELDS]:
            raise MtnlgError(f"{path} sets {odd[0]}, which is not supported. Use another model.")
        if kind == "Dense":
            layer = {"outputs": given.get("out_features"), "bias": given.get("bias", True)}
            dense.append(layer | {"activation": _activation(path, given.get("activation_function", "torch.nn.Tanh"))})
    found = {"modes": [ours[mode] for mode in modes], "dense": dense, "normalize": files[-1][0] == "Normalize"}
    return found | {"include_prompt": fields.get("include_prompt", True)}


def _score_function(model: dict[str, Any], fields: dict[str, Any], labels: int) -> Any:
    """Three versions of the library store it in three places."""
    note = fields.get("sentence_transformers")
    name = model.get("activation_fn") or (note.get("activation_fn") if isinstance(note, dict) else None)
    usual = _ACTIVATIONS["identity" if labels > 1 else "sigmoid"]
    return name or fields.get("sbert_ce_default_activation_function") or usual


def _activation(where: Path, name: Any) -> str:
    if not str(name).startswith("torch.") or (ours := str(name).rpartition(".")[2].lower()) not in _ACTIVATIONS:
        raise MtnlgError(f"{where}: the activation {name!r} is not supported. Use Identity, Sigmoid or Tanh.")
    return ours
