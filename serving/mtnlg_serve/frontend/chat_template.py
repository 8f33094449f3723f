"""A model's chat template, whose faults are blamed on a request's field."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg.text import chat_template, special_tokens
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.tool_parser import TAG


class ChatTemplate:
    def __init__(self, settings: Mapping[str, Any], field: str) -> None:
        with blaming(field):
            self._template = chat_template.ChatTemplate(settings)
        source = self._template.source_for_tools
        self.knows_tools = TAG in source and "tools" in source  # In the one form that replies are held to.

    def render(self, messages: list[Any], tools: list[Any] | None, field: str) -> str:
        with blaming(field):
            return self._template.render(messages, tools)


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except MtnlgError as error:
        raise BadRequest(f"{field}: {error}", field) from None


class LiteralTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._literal = special_tokens.LiteralTokenizer(tokenizer)
        self.settings, self.hide, self.reveal = self._literal.settings, self._literal.hide, self._literal.reveal

    def encode(self, text: str, field: str, add_special: bool) -> list[int]:
        with blaming(field):
            return self._literal.encode_batch([text], add_special)[0]

    def starts(self, text: str, field: str) -> list[int]:
        with blaming(field):
            return self._literal.starts(text)
