"""Prevents special-token injection: user text that spells `<|im_end|>` is tokenized as plain text."""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import tokenizers

from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer, stop_caching, within_memory
from mtnlg.utils.text_files import find_surrogate

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
# Separate secrets, since a template's error message may reveal the escape prefix.
_ALIAS, _ESCAPE = secrets.token_hex(12), secrets.token_hex(12)
_ESCAPED = re.compile(f"{_ESCAPE}((?:[0-9a-f]{{2}})+)h")


class LiteralTokenizer:
    """A copy of a tokenizer that knows its special tokens only by secret aliases.

    Cutting the text at special tokens instead would change the spaces that many tokenizers add or strip around them.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        pipeline, self.settings = tokenizer.serialize()
        self._backend = backend = tokenizers.Tokenizer.from_str(pipeline)
        stop_caching(backend)
        backend.encode_special_tokens = True
        special = {token: added for token, added in backend.get_added_tokens_decoder().items() if added.special}
        self._aliases = {added.content: f"[{_ALIAS}{token}]" for token, added in special.items()}
        backend.add_tokens(
            [
                tokenizers.AddedToken(self._aliases[added.content], **{flag: getattr(added, flag) for flag in _FLAGS})
                for added in special.values()
            ]
        )
        self._ids = {backend.token_to_id(self._aliases[added.content]): token for token, added in special.items()}
        self._special = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)")

    def encode_batch(self, texts: Sequence[str], add_special: bool = False) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(list(map(_validated, texts)), add_special_tokens=add_special)
        return [[self._ids.get(token, token) for token in encoding.ids] for encoding in encodings]

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        return self.encode_batch([text], add_special)[0]

    def starts(self, text: str) -> list[int]:
        """The character at which each token starts."""
        offsets = self._backend.encode_batch([_validated(text)], add_special_tokens=False)[0].offsets
        return [start for start, _ in offsets]

    def hide(self, value: Any) -> Any:
        """`value` with its special-token text escaped, to pass through a template."""
        if isinstance(value, str):
            return self._special.sub(lambda found: _escaped(found[0]), value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list | tuple) else value

    def reveal(self, rendered: str) -> str:
        """The text to encode: the template's special tokens become aliases, and `hide` is undone."""
        aliased = self._special.sub(lambda found: self._aliases[found[0]], rendered)
        return _ESCAPED.sub(lambda found: _unescaped(found[1]), aliased)


@lru_cache(256)  # So that a text of a million special tokens does not make a million strings.
def _escaped(token: str) -> str:
    return f"{_ESCAPE}{token.encode().hex()}h"


@lru_cache(256)
def _unescaped(digits: str) -> str:
    return bytes.fromhex(digits).decode(errors="replace")


def _validated(text: str) -> str:
    if (index := find_surrogate(text)) is not None:
        raise MtnlgError(f"it has half of a surrogate pair, {text[index]!a}. Remove it or supply the whole character.")
    return within_memory(text)
