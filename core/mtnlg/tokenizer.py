"""Text to token ids and back, from Hugging Face tokenizer files."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from mtnlg import hub
from mtnlg.errors import MtnlgError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
)
END_OF_TEXT = "<|endoftext|>"
SMALLEST_BPE_VOCABULARY = 257  # Every byte, and END_OF_TEXT.

_USUAL_NAMES = {
    "eos_token": (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]"),
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "[CLS]", END_OF_TEXT),
}
_ROLES = ("eos_token", "bos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_KEPT_SETTINGS = ("chat_template", "model_max_length")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))
}


class Tokenizer:
    """A `tokenizers` pipeline with its special tokens and chat template."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: dict[str, Any] | None = None) -> None:
        """`settings` has the keys of tokenizer_config.json; a role may also be given by id, as `eos_token_id`."""
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        settings = settings or {}
        self._roles = {role: token for role in _ROLES if (token := self._find_role(role, settings)) is not None}
        self._kept_settings = {key: settings[key] for key in _KEPT_SETTINGS if settings.get(key) is not None}
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens(sorted(set(self._roles.values()) - added))  # As transformers does.
        self._added = backend.get_added_tokens_decoder()
        self.vocab_size: int = max(backend.get_vocab().values(), default=-1) + 1
        self.eos_id = self._role_id("eos_token")
        self.bos_id = self._role_id("bos_token")
        self.unk_id = self._role_id("unk_token")

    @staticmethod
    def present_in(folder: str | Path) -> bool:
        folder = Path(folder)
        return (folder / "tokenizer.json").is_file() or all(
            (folder / name).is_file() for name in ("vocab.json", "merges.txt")
        )

    @classmethod
    def load(cls, name_or_path: str | Path) -> Tokenizer:
        """Load from a folder, a tokenizer.json, a run folder (its newest checkpoint) or a hub name."""
        path = _locate(str(name_or_path))
        folder, file = (path.parent, path) if path.is_file() else (path, path / "tokenizer.json")
        settings = _read_settings(folder)
        try:
            if file.is_file():
                backend = tokenizers.Tokenizer.from_str(_read_text(file))
            else:
                backend = _read_gpt2_files(folder, settings)
        except MtnlgError:
            raise
        except Exception as error:  # The library raises plain Exception.
            raise MtnlgError(f"{path} does not hold a valid tokenizer ({error}). Copy or download it again.") from error
        return cls(backend, settings)

    @classmethod
    def train_bpe(cls, texts: Iterable[str], vocab_size: int) -> Tokenizer:
        """Train a GPT-2 style vocabulary. It comes out smaller than asked if the text runs out of pairs to merge."""
        if vocab_size < SMALLEST_BPE_VOCABULARY:
            raise MtnlgError(
                f"A vocabulary of {vocab_size} cannot hold the 256 bytes and {END_OF_TEXT}. "
                f"Ask for {SMALLEST_BPE_VOCABULARY} or more."
            )
        backend = _byte_level(models.BPE())
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=sorted(_BYTE_OF_CHARACTER),
            show_progress=False,
        )
        backend.train_from_iterator(map(_checked, texts), trainer)
        return cls(backend)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        """The text of tokenizer.json, and the settings of tokenizer_config.json, such as `chat_template`."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # The class that takes tokenizer.json as it stands.
            "clean_up_tokenization_spaces": False,
            **self._roles,
            **self._kept_settings,
        }
        return self._backend.to_str(), settings

    def save(self, folder: str | Path) -> None:
        """Write tokenizer.json and tokenizer_config.json, which transformers also loads."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        pipeline, settings = self.serialize()
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        (folder / "tokenizer.json").write_text(pipeline, encoding="utf-8")

    @property
    def chat_template(self) -> Any:
        """Its text, or a list of named ones; None for a base model."""
        return self._kept_settings.get("chat_template") or None

    def with_chat_template(self, template: str) -> Tokenizer:
        pipeline, settings = self.serialize()
        return Tokenizer(tokenizers.Tokenizer.from_str(pipeline), settings | {"chat_template": template})

    def stop_caching(self) -> None:
        stop_caching(self._backend)

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        """With `add_special`, also the tokens that the model expects around a text, such as Llama's BOS."""
        return self.encode_batch([text], add_special)[0]

    def encode_batch(self, texts: Sequence[str], add_special: bool = False) -> list[list[int]]:
        """Encode on several threads, without holding the GIL."""
        encodings = self._backend.encode_batch_fast([_checked(text) for text in texts], add_special_tokens=add_special)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int], skip_special: bool = False) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=skip_special)

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds in the middle of a text; they may be part of a character.

        Some models have more embedding rows than tokens. As in `decode`, those ids spell nothing.
        """
        if token_id in self._added:
            return self._added[token_id].content.encode()
        token = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        if "ByteLevel" in self._decoder_kinds and all(character in _BYTE_OF_CHARACTER for character in token):
            return bytes(_BYTE_OF_CHARACTER[character] for character in token)
        if "ByteFallback" in self._decoder_kinds and (match := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(match[1])
        if "WordPiece" in self._decoder_kinds:
            return (token[2:] if token.startswith("##") else " " + token).encode()
        return token.replace("\u2581", " ").encode()

    def is_special(self, token_id: int) -> bool:
        """Whether `decode(..., skip_special=True)` drops this token."""
        return token_id in self._added and self._added[token_id].special

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what decides `encode`'s ids, whichever files or library version they came from."""
        pipeline = json.loads(self._backend.to_str())
        parts = {key: _set_options(pipeline[key]) for key in ("normalizer", "pre_tokenizer")}
        parts["model"] = {key: value for key, value in pipeline["model"].items() if value}
        parts["added"] = sorted(
            (token_id, token.content, token.lstrip, token.rstrip, token.single_word)
            for token_id, token in self._added.items()
        )
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    @cached_property
    def _decoder_kinds(self) -> set[str]:
        decoder = json.loads(self._backend.to_str())["decoder"] or {}
        return {step.get("type") for step in decoder.get("decoders", [decoder])}

    def _role_id(self, role: str) -> int | None:
        return self._backend.token_to_id(self._roles[role]) if role in self._roles else None

    def _find_role(self, role: str, settings: dict[str, Any]) -> str | None:
        name, token_id = _token_name(settings.get(role)), settings.get(f"{role}_id")
        if name is not None and self._backend.token_to_id(name) is not None:
            return name
        if name is not None and role == "eos_token":
            raise MtnlgError(
                f"The tokenizer's eos_token {name!r} is not in its vocabulary. Correct it in tokenizer_config.json."
            )
        if isinstance(token_id, list) and token_id:
            token_id = token_id[0]
        if isinstance(token_id, int) and 0 <= token_id < 2**32 and (name := self._backend.id_to_token(token_id)):
            return name
        # Only declared tokens count: "<s>" may be an ordinary word of the vocabulary.
        added = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        return next((usual for usual in _USUAL_NAMES.get(role, ()) if usual in added), None)


def stop_caching(backend: tokenizers.Tokenizer) -> None:
    """Each thread that encodes would otherwise keep its own megabytes of words, for each tokenizer."""
    if resize := getattr(backend.model, "_resize_cache", None):  # Only BPE and Unigram have a cache.
        resize(0)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MtnlgError(
            f"The text has half of a surrogate pair, {text[error.start]!a}, at character {error.start}. "
            "Remove it or supply the whole character."
        ) from None
    return text


def _set_options(node: Any) -> Any:
    """`node` without the options that are off, which library versions spell differently, or that only move offsets."""
    if isinstance(node, dict):
        return {key: _set_options(value) for key, value in node.items() if value and key != "trim_offsets"}
    return [_set_options(item) for item in node] if isinstance(node, list) else node


def _token_name(entry: Any) -> str | None:
    name = entry.get("content") if isinstance(entry, dict) else entry
    return name if isinstance(name, str) and name else None


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        steps = {
            int(number): manifest.parent
            for manifest in path.glob("checkpoints/step-*/manifest.json")
            if (number := manifest.parent.name.removeprefix("step-")).isdecimal()
        }
        if steps:
            path = steps[max(steps)]
    elif hub.looks_like_hub_name(name):
        path = hub.fetch(name, [*TOKENIZER_FILES, "config.json"])
    else:
        raise MtnlgError(f"There is no tokenizer at '{name}'. Give a folder, a tokenizer.json or a hub name.")
    if not Tokenizer.present_in(path):
        raise MtnlgError(f"'{name}' has no tokenizer: it needs tokenizer.json, or vocab.json and merges.txt.")
    return path


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise MtnlgError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def _read_object(path: Path) -> dict[str, Any]:
    """A JSON file's object; empty if there is no such file."""
    try:
        content = json.loads(_read_text(path)) if path.is_file() else {}
    except json.JSONDecodeError as error:
        raise MtnlgError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Copy it again.") from error
    if not isinstance(content, dict):
        raise MtnlgError(f"{path} should hold a JSON object. Copy it again.")
    return content


def _read_settings(folder: Path) -> dict[str, Any]:
    model_config = _read_object(folder / "config.json")
    settings = {key: model_config.get(key) for key in ("eos_token_id", "bos_token_id")}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        settings |= {key: value for key, value in _read_object(folder / name).items() if value is not None}
    if (folder / "chat_template.jinja").is_file():
        settings["chat_template"] = _read_text(folder / "chat_template.jinja")
    return settings


def _byte_level(model: models.Model, add_prefix_space: bool = False) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.post_processor = processors.ByteLevel(trim_offsets=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _read_gpt2_files(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    if not str(settings.get("tokenizer_class", "GPT2")).startswith("GPT2"):
        raise MtnlgError(
            f"{folder} is a {settings['tokenizer_class']}, whose rules vocab.json and merges.txt do not record. "
            "Add the model's tokenizer.json."
        )
    vocabulary = _read_object(folder / "vocab.json")
    merges = []
    for number, line in enumerate(_read_text(folder / "merges.txt").split("\n"), 1):
        pair = line.split()
        if not pair or (number == 1 and line.startswith("#version")):
            continue
        if len(pair) != 2:
            raise MtnlgError(f"{folder / 'merges.txt'}, line {number}: expected two tokens. Copy the file again.")
        merges.append((pair[0], pair[1]))
    backend = _byte_level(models.BPE(vocabulary, merges), bool(settings.get("add_prefix_space")))
    if END_OF_TEXT in vocabulary:
        backend.add_special_tokens([END_OF_TEXT])
    for token_id, entry in sorted((int(key), entry) for key, entry in settings.get("added_tokens_decoder", {}).items()):
        backend.add_tokens([tokenizers.AddedToken(**entry)])
        if backend.token_to_id(entry["content"]) != token_id:
            raise MtnlgError(f"{folder}: {entry['content']!r} cannot take id {token_id}. Add the tokenizer.json.")
    if settings.get("add_bos_token"):
        bos = _token_name(settings.get("bos_token")) or END_OF_TEXT
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return backend
