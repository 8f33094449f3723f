"""sentence-transformers' pooling files, which say how hidden states become an embedding."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mtnlg.config import ModelConfig, Pooling
from mtnlg.errors import MtnlgError
from mtnlg.utils.files import read_json, read_json_object, read_optional_object

MODULES, SETTINGS, POOLING = "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"
POOLING_FILES = (MODULES, SETTINGS, POOLING)

# In the order in which sentence-transformers concatenates them.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len": "pooling_mode_mean_sqrt_len_tokens",
}


def read_pooling(folder: Path) -> Pooling | None:
    if not (folder / MODULES).is_file():
        return None
    modules = read_json(folder / MODULES)
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise MtnlgError(f"{folder / MODULES} must hold a list of objects. Copy it again.")
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds == ["Transformer"]:
        return None
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise MtnlgError(
            f"{folder / MODULES} lists {', '.join(kinds)}, and only Transformer, Pooling and Normalize are supported. "
            "Use another model."
        )
    path = folder / str(modules[1].get("path", "")) / "config.json"
    if not path.is_file():
        raise MtnlgError(f"{path} is missing, and {MODULES} calls for it. Copy the model again.")
    settings = read_optional_object(folder / SETTINGS)
    tokenizer_config = folder / "tokenizer_config.json"
    if settings.get("do_lower_case") and read_optional_object(tokenizer_config).get("do_lower_case") is False:
        raise MtnlgError(
            f"{folder / SETTINGS} has do_lower_case, and the tokenizer keeps case. "
            "Set do_lower_case to true and strip_accents to false in tokenizer_config.json."
        )
    modes = _modes(read_json_object(path))
    if unknown := [mode for mode in modes or ["no pooling"] if mode not in _FLAGS]:
        raise MtnlgError(f"{path} asks for {unknown[0]}. Use a model that pools by {', '.join(_FLAGS)}.")
    fields = {"modes": modes, "normalize": "Normalize" in kinds, "max_tokens": settings.get("max_seq_length")}
    try:
        return Pooling.model_validate(fields)
    except ValidationError as error:
        raise MtnlgError(f"{folder / SETTINGS}: max_seq_length must be a number of tokens. Correct it.") from error


def pooling_files(config: ModelConfig) -> dict[str, Any]:
    """The JSON of each file, by its path in the folder."""
    if (pooling := config.pooling) is None:
        return {}
    if list(pooling.modes) != [mode for mode in _FLAGS if mode in pooling.modes]:
        raise MtnlgError(f"sentence-transformers joins pooling modes in the order {', '.join(_FLAGS)}. Use that order.")
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if pooling.normalize else {})
    return {
        MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        SETTINGS: {"max_seq_length": pooling.max_tokens, "do_lower_case": False},
        POOLING: {"word_embedding_dimension": config.hidden}
        | {flag: mode in pooling.modes for mode, flag in _FLAGS.items()},
    }


def _modes(fields: dict[str, Any]) -> list[str]:
    if named := fields.get("pooling_mode"):
        return [str(name).removesuffix("_tokens") for name in (named if isinstance(named, list) else [named])]
    flags = {"pooling_mode_mean_tokens": True} | fields
    chosen = [key for key, on in flags.items() if on and key.startswith("pooling_mode_")]
    unknown = [key for key in chosen if key not in _FLAGS.values()]
    return [mode for mode, flag in _FLAGS.items() if flag in chosen] + unknown
