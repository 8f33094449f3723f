"""Text to token ids and back, from Hugging Face tokenizer files."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models, processors, trainers

from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer_files import (
    END_OF_TEXT,
    KEPT_SETTINGS,
    PLAIN_FINGERPRINT,
    SAVED_SETTINGS,
    WORDPIECE_ROLES,
    byte_level,
    has_bert_pairs,
    is_role,
    locate,
    needs_transformers,
    present_in,
    read_plain,
    read_with_transformers,
    token_name,
    wordpiece,
)
from mtnlg.utils.host import allocatable_memory
from mtnlg.utils.text_files import find_surrogate

SMALLEST_BPE_VOCABULARY = 257  # Every byte, and END_OF_TEXT.

_LARGEST_TRAINED_VOCABULARY = 1 << 24
_LONG_TEXT, _MEMORY_PER_BYTE = 1 << 20, 320  # Measured: 180 to 313 bytes for each byte of text.
_USUAL_NAMES = {
    "eos_token": (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]"),
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "[CLS]", END_OF_TEXT),
} | {role: (name,) for role, name in WORDPIECE_ROLES.items()}
_ROLES = ("eos_token", "bos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))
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
        self._kept_settings = {key: settings[key] for key in KEPT_SETTINGS if settings.get(key) not in (None, False)}
        self._kept_settings |= {key: x for key, x in settings.items() if is_role(key, x) and key not in _ROLES}
        backend.encode_special_tokens = "split_special_tokens" in self._kept_settings
        self._resolved_from: Path | None = None
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens(sorted(set(self._roles.values()) - added))  # As transformers does.
        self._added = backend.get_added_tokens_decoder()
        self.vocab_size: int = max(backend.get_vocab().values(), default=-1) + 1
        ids = {role: backend.token_to_id(token) for role, token in self._roles.items()}
        self.eos_id, self.bos_id, self.unk_id = map(ids.get, ("eos_token", "bos_token", "unk_token"))
        self.cls_id, self.sep_id, self.mask_id = map(ids.get, ("cls_token", "sep_token", "mask_token"))

    @staticmethod
    def present_in(folder: str | Path) -> bool:
        return present_in(Path(folder))

    @classmethod
    def load(cls, name_or_path: str | Path) -> Tokenizer:
        """Load from a folder, a tokenizer.json, a vocab.txt, a run folder (its newest checkpoint) or a hub name."""
        path = locate(str(name_or_path))
        if not needs_transformers(path):
            tokenizer = cls(*read_plain(path))
            is_odd = None not in (tokenizer.cls_id, tokenizer.sep_id) and tokenizer.pair_layout != (1, True)
            return tokenizer._with_bert_pairs() if is_odd and has_bert_pairs(path) else tokenizer
        tokenizer = cls(*read_with_transformers(path))
        tokenizer._resolved_from = path.absolute()
        return tokenizer

    @classmethod
    def train_bpe(cls, texts: Iterable[str], vocab_size: int) -> Tokenizer:
        """Train a GPT-2 style vocabulary. It comes out smaller than asked if the text runs out of pairs to merge."""
        if vocab_size < SMALLEST_BPE_VOCABULARY:
            raise MtnlgError(
                f"A vocabulary of {vocab_size} cannot hold the 256 bytes and {END_OF_TEXT}. "
                f"Ask for {SMALLEST_BPE_VOCABULARY} or more."
            )
        backend = byte_level(models.BPE())
        trainer = trainers.BpeTrainer(
            vocab_size=_trainable(vocab_size),
            special_tokens=[END_OF_TEXT],
            initial_alphabet=sorted(_BYTE_OF_CHARACTER),
            show_progress=False,
        )
        backend.train_from_iterator(map(_validated, texts), trainer)
        return cls(backend)

    @classmethod
    def train_wordpiece(cls, texts: Callable[[], Iterable[str]], vocab_size: int) -> Tokenizer:
        """Train an uncased BERT vocabulary, reading `texts()` twice. Every character gets in, whatever the size."""
        specials = list(WORDPIECE_ROLES.values())
        backend = wordpiece({token: index for index, token in enumerate(specials)}, lowercase=True)
        seen: set[str] = set()
        for text in texts():
            seen.update(text)
        characters = set(backend.normalizer.normalize_str(_validated(" ".join(seen)))) - {" "}
        # Left to itself, the trainer numbers these in a different order each time, and then breaks ties differently.
        endings = [f"##{character}" for character in sorted(characters)]
        trainer = trainers.WordPieceTrainer(
            vocab_size=_trainable(vocab_size), special_tokens=specials + endings, show_progress=False
        )
        backend.train_from_iterator(texts(), trainer)
        return cls(wordpiece(backend.get_vocab(), lowercase=True))

    def serialize(self) -> tuple[str, dict[str, Any]]:
        """The text of tokenizer.json, and the settings of tokenizer_config.json, such as `chat_template`."""
        settings = {
            **SAVED_SETTINGS,
            # Without this, transformers would drop a pair's segment ids.
            **({} if self.cls_id is None else {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}),
            **self._roles,
            **self._kept_settings,
        }
        return self._backend.to_str(), settings

    @classmethod
    def deserialize(cls, pipeline: str, settings: dict[str, Any]) -> Tokenizer:
        return cls(tokenizers.Tokenizer.from_str(pipeline), settings)

    def save(self, folder: str | Path) -> None:
        """Write tokenizer.json and tokenizer_config.json, which transformers also loads."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        pipeline, settings = self.serialize()
        if self._plain_fingerprint:
            settings[PLAIN_FINGERPRINT] = self._plain_fingerprint
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        (folder / "tokenizer.json").write_text(pipeline, encoding="utf-8")

    @property
    def chat_template(self) -> Any:
        """Its text, or a list of named ones; None for a base model."""
        return self._kept_settings.get("chat_template") or None

    def with_chat_template(self, template: str) -> Tokenizer:
        pipeline, settings = self.serialize()
        copy = Tokenizer.deserialize(pipeline, settings | {"chat_template": template})
        copy._resolved_from = self._resolved_from
        return copy

    def with_special_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        """A copy in which each is one special token, as after transformers' `add_special_tokens`.

        A token that the vocabulary has keeps its id. The others get the next ids, in order.
        """
        pipeline, settings = self.serialize()
        backend = tokenizers.Tokenizer.from_str(pipeline)
        backend.add_special_tokens([tokenizers.AddedToken(_validated(token), special=True) for token in tokens])
        return Tokenizer(backend, settings | {PLAIN_FINGERPRINT: None})

    def stop_caching(self) -> None:
        stop_caching(self._backend)

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        """With `add_special`, also the tokens that the model expects around a text, such as Llama's BOS."""
        return self.encode_batch([text], add_special)[0]

    def encode_batch(self, texts: Sequence[str], add_special: bool = False) -> list[list[int]]:
        """Encode on several threads, without holding the GIL."""
        encodings = self._backend.encode_batch_fast(list(map(_validated, texts)), add_special_tokens=add_special)
        return [encoding.ids for encoding in encodings]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the character span of each."""
        # The library's `encode` would hold the GIL throughout.
        (encoding,) = self._backend.encode_batch([_validated(text)], add_special_tokens=False)
        return encoding.ids, encoding.offsets

    @cached_property
    def pair_layout(self) -> tuple[int, bool]:
        """How many separators come between two texts, and whether the second gets segment 1. BERT's is (1, True)."""
        empty = self._backend.encode("", "")
        if len(empty.ids) < 3:  # The pipeline has no template.
            return 1, True
        inputs = self._kept_settings.get("model_input_names", ["token_type_ids"])
        return len(empty.ids) - 2, empty.type_ids[-1] == 1 and "token_type_ids" in inputs

    @cached_property
    def word_piece_prefix(self) -> str:
        """What marks a token that continues a word, such as `##`. Empty for most other vocabularies than BERT's."""
        return getattr(self._backend.model, "continuing_subword_prefix", None) or ""

    def _with_bert_pairs(self) -> Tokenizer:
        """A copy whose pairs have BERT's layout, whatever this one's are."""
        assert self.cls_id is not None and self.sep_id is not None
        pipeline, settings = self.serialize()
        backend = tokenizers.Tokenizer.from_str(pipeline)
        separator, opener = (self._roles["sep_token"], self.sep_id), (self._roles["cls_token"], self.cls_id)
        backend.post_processor = processors.BertProcessing(separator, opener)
        return Tokenizer(backend, settings | {"model_input_names": None})

    def token(self, token_id: int) -> str:
        """As the vocabulary spells it, such as `##ing`."""
        return self._backend.id_to_token(token_id) or ""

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

    @property
    def special_ids(self) -> dict[str, int]:
        return {token.content: token_id for token_id, token in self._added.items() if token.special}

    def is_special(self, token_id: int) -> bool:
        """Whether `decode(..., skip_special=True)` drops this token."""
        return token_id in self._added and self._added[token_id].special

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what decides `encode`'s ids, whichever files or library version they came from."""
        pipeline = json.loads(self._backend.to_str())
        parts = {key: _enabled_options(pipeline[key]) for key in ("normalizer", "pre_tokenizer")}
        parts["model"] = {key: value for key, value in pipeline["model"].items() if value}
        parts["added"] = sorted(
            (token_id, token.content, token.lstrip, token.rstrip, token.single_word)
            for token_id, token in self._added.items()
        )
        if self._backend.encode_special_tokens:
            parts["split_special_tokens"] = True
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    def accepts(self, fingerprint: str) -> bool:
        """Whether ids that were recorded under `fingerprint` are this tokenizer's.

        transformers may split text otherwise than a folder's tokenizer.json says, as it does for SmolLM2. Datasets and
        checkpoints that were made with the file as it stands spell the same tokens, so they are accepted too.
        """
        return fingerprint == self.fingerprint or fingerprint == self._plain_fingerprint

    @cached_property
    def _plain_fingerprint(self) -> str | None:
        """That of the folder's vocabulary file as it stands, if it differs and yet its ids mean the same."""
        if self._resolved_from and PLAIN_FINGERPRINT not in self._kept_settings:
            with suppress(MtnlgError):
                plain = Tokenizer(*read_plain(self._resolved_from))
                same_tokens = plain._backend.get_vocab().items() <= self._backend.get_vocab().items()
                if same_tokens and plain.fingerprint != self.fingerprint:
                    return plain.fingerprint
        return self._kept_settings.get(PLAIN_FINGERPRINT)

    @cached_property
    def _decoder_kinds(self) -> set[str]:
        decoder = json.loads(self._backend.to_str())["decoder"] or {}
        return {step.get("type") for step in decoder.get("decoders", [decoder])}

    def _find_role(self, role: str, settings: dict[str, Any]) -> str | None:
        name, token_id = token_name(settings.get(role)), settings.get(f"{role}_id")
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
    """Turn off the word cache, which takes megabytes for each thread and each tokenizer."""
    if resize := getattr(backend.model, "_resize_cache", None):  # Only BPE and Unigram have a cache.
        resize(0)


def _trainable(vocab_size: int) -> int:
    """The trainers reserve memory for every token before they read any text."""
    if vocab_size > _LARGEST_TRAINED_VOCABULARY:
        raise MtnlgError(
            f"A vocabulary of {vocab_size:,} is too large. Ask for {_LARGEST_TRAINED_VOCABULARY:,} or fewer."
        )
    return vocab_size


def _validated(text: str) -> str:
    if (index := find_surrogate(text)) is not None:
        raise MtnlgError(
            f"The text has half of a surrogate pair, {text[index]!a}, at character {index}. "
            "Remove it or supply the whole character."
        )
    return within_memory(text)


def within_memory(text: str) -> str:
    """Refuse a text that there is no memory to encode, as the library aborts the process when it cannot allocate."""
    if len(text) > _LONG_TEXT and (needed := len(text.encode()) * _MEMORY_PER_BYTE) > (free := allocatable_memory()):
        raise MtnlgError(
            f"A text of {len(text):,} characters needs about {needed / 1e9:.1f} GB to tokenize in one piece, "
            f"and {free / 1e9:.1f} GB is free. Split it, or leave it out."
        )
    return text


def _enabled_options(node: Any) -> Any:
    """`node` without the options that are off, which library versions spell differently, or that only move offsets."""
    if isinstance(node, dict):
        return {key: _enabled_options(value) for key, value in node.items() if value and key != "trim_offsets"}
    return [_enabled_options(item) for item in node] if isinstance(node, list) else node
