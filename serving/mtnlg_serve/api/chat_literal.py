"""Tokenizes a request's words so that they stay words, and blames a fault on its field."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mtnlg.chat import literal
from mtnlg.errors import MtnlgError
from mtnlg.tokenizer import Tokenizer
from mtnlg_serve.errors import BadRequest


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except MtnlgError as error:
        raise BadRequest(f"{field}: {error}", field) from None


class LiteralTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._literal = literal.LiteralTokenizer(tokenizer)
        self.settings, self.hide, self.reveal = self._literal.settings, self._literal.hide, self._literal.reveal

    def encode(self, text: str, field: str, add_special: bool) -> list[int]:
        with blaming(field):
            return self._literal.encode_batch([text], add_special)[0]

    def starts(self, text: str, field: str) -> list[int]:
        with blaming(field):
            return self._literal.starts(text)
