"""Finds and reads the files in which tokenizers are published."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from mtnlg.checkpoint.runs import newest_checkpoint
from mtnlg.errors import MtnlgError
from mtnlg.utils import hub
from mtnlg.utils.files import read_optional_object, user_path
from mtnlg.utils.text_files import read_text

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
)
END_OF_TEXT = "<|endoftext|>"
WORDPIECE_ROLES = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}

# What tokenizer_config.json calls the options of BERT's normalizer. It takes precedence, as in transformers.
_NORMALIZER_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def present_in(folder: Path) -> bool:
    forms = (["tokenizer.json"], ["vocab.json", "merges.txt"], ["vocab.txt"])
    return any(all((folder / name).is_file() for name in form) for form in forms)


def read_tokenizer(name: str) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The pipeline, and the settings of tokenizer_config.json."""
    path = _locate(name)
    folder = path.parent if path.is_file() else path
    file = (
        path
        if path.is_file()
        else next(x for x in map(folder.joinpath, ("tokenizer.json", "vocab.txt", "merges.txt")) if x.is_file())
    )
    settings = _read_settings(folder)
    try:
        if file.name == "merges.txt":
            backend = _read_gpt2_files(folder, settings)
        elif file.suffix.lower() == ".txt":
            backend = _read_wordpiece_file(file, settings)
        else:
            backend = tokenizers.Tokenizer.from_str(read_text(file))
        if isinstance(backend.normalizer, normalizers.BertNormalizer):
            for key in _NORMALIZER_OPTIONS.keys() & settings.keys():
                setattr(backend.normalizer, _NORMALIZER_OPTIONS[key], settings[key])
    except MtnlgError:
        raise
    except Exception as error:  # The library raises plain Exception.
        raise MtnlgError(f"{path} does not hold a valid tokenizer ({error}). Copy or download it again.") from error
    return backend, settings


def wordpiece(
    vocabulary: dict[str, int], lowercase: bool, roles: dict[str, str] = WORDPIECE_ROLES
) -> tokenizers.Tokenizer:
    """BERT's pipeline."""
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=roles["unk_token"]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    separator, opener = ((roles[role], vocabulary[roles[role]]) for role in ("sep_token", "cls_token"))
    backend.post_processor = processors.BertProcessing(separator, opener)
    backend.decoder = decoders.WordPiece()
    backend.add_special_tokens([token for token in roles.values() if token in vocabulary])
    return backend


def _read_wordpiece_file(path: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    # A token's id is its line's number, so only blank lines at the end can be dropped.
    lines = read_text(path).rstrip("\n \t").split("\n")
    vocabulary = {line.strip(" \t"): number for number, line in enumerate(lines)}
    roles = {role: token_name(settings.get(role)) or usual for role, usual in WORDPIECE_ROLES.items()}
    if absent := [roles[role] for role in ("unk_token", "cls_token", "sep_token") if roles[role] not in vocabulary]:
        raise MtnlgError(f"{path} has no line with {absent[0]}. Name a BERT vocabulary, which has one token a line.")
    cased = any(token.isascii() and token.isalpha() and not token.islower() for token in vocabulary)
    backend = wordpiece(vocabulary, lowercase=not cased, roles=roles)
    _add_listed_tokens(backend, settings, path.parent)
    return backend


def token_name(entry: Any) -> str | None:
    name = entry.get("content") if isinstance(entry, dict) else entry
    return name if isinstance(name, str) and name else None


def _locate(name: str) -> Path:
    path = user_path(name)
    if path.is_file():
        return path
    if path.is_dir():
        path = newest_checkpoint(path) or path
    elif hub.looks_like_hub_name(name):
        path = hub.fetch(name, [*TOKENIZER_FILES, "config.json"])
    else:
        raise MtnlgError(
            f"There is no tokenizer at '{name}'. Give a folder, a tokenizer.json, a vocab.txt or a hub name."
        )
    if not present_in(path):
        raise MtnlgError(
            f"'{name}' has no tokenizer: it needs tokenizer.json, vocab.txt, or vocab.json and merges.txt."
        )
    return path


def _read_settings(folder: Path) -> dict[str, Any]:
    model_config = read_optional_object(folder / "config.json")
    settings = {key: model_config.get(key) for key in ("eos_token_id", "bos_token_id")}
    if model_config.get("model_type") == "distilbert":
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        settings |= {key: value for key, value in read_optional_object(folder / name).items() if value is not None}
    if (folder / "chat_template.jinja").is_file():
        settings["chat_template"] = read_text(folder / "chat_template.jinja")
    return settings


def byte_level(model: models.Model, add_prefix_space: bool = False) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.post_processor = processors.ByteLevel(trim_offsets=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _add_listed_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> None:
    listed = {int(key): entry for key, entry in settings.get("added_tokens_decoder", {}).items()}
    if not listed:  # Where transformers kept them before 4.34.
        special = {token_name(x) for key, x in settings.items() if key.endswith("_token")}
        special.update(map(token_name, settings.get("additional_special_tokens", ())))
        for token, token_id in read_optional_object(folder / "added_tokens.json").items():
            listed[token_id] = {"content": token, "special": token in special, "normalized": token not in special}
    for token_id, entry in sorted(listed.items()):
        backend.add_tokens([tokenizers.AddedToken(**entry)])
        if backend.token_to_id(entry["content"]) != token_id:
            raise MtnlgError(f"{folder}: {entry['content']!r} cannot take id {token_id}. Add the tokenizer.json.")


def _read_gpt2_files(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    if not str(settings.get("tokenizer_class", "GPT2")).startswith("GPT2"):
        raise MtnlgError(
            f"{folder} is a {settings['tokenizer_class']}, whose rules vocab.json and merges.txt do not record. "
            "Add the model's tokenizer.json."
        )
    vocabulary = read_optional_object(folder / "vocab.json")
    merges = []
    for number, line in enumerate(read_text(folder / "merges.txt").split("\n"), 1):
        pair = line.split()
        if not pair or (number == 1 and line.startswith("#version")):
            continue
        if len(pair) != 2:
            raise MtnlgError(f"{folder / 'merges.txt'}, line {number}: expected two tokens. Copy the file again.")
        merges.append((pair[0], pair[1]))
    backend = byte_level(models.BPE(vocabulary, merges), bool(settings.get("add_prefix_space")))
    if END_OF_TEXT in vocabulary:
        backend.add_special_tokens([END_OF_TEXT])
    _add_listed_tokens(backend, settings, folder)
    if settings.get("add_bos_token"):
        bos = token_name(settings.get("bos_token")) or END_OF_TEXT
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return backend
