"""Builds few-shot prompts: a plain document for a base model, or a conversation for a chat model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mtnlg_serve.errors import ContextLengthExceeded
from mtnlg_serve.frontend.input_processor import InputProcessor


@dataclass(frozen=True)
class Prompter:
    input_processor: InputProcessor
    field: str  # The request field that a tokenizer error names.
    cue: str  # What comes before each reply in a document, such as "\nAnswer:".
    shots: Sequence[tuple[str, str]]  # Each example's query and reply.

    def tokens(self, query: str, reply_prefix: str = "") -> list[int]:
        """The prompt for `query`, with the reply begun by `reply_prefix`."""
        if self.input_processor.is_chat_model:
            turns = [turn for shot in self.shots for turn in zip(("user", "assistant"), shot, strict=True)]
            messages = [{"role": role, "content": content} for role, content in (*turns, ("user", query))]
            return self.input_processor.conversation(messages, self.field, reply_prefix=reply_prefix)
        examples = "".join(f"{shot_query}{self.cue} {reply}\n\n" for shot_query, reply in self.shots)
        document = f"{examples}{query}{self.cue}{reply_prefix and ' '}{reply_prefix}"
        return self.input_processor.encode_literal(document, self.field)

    def room(self, query: str, reply_prefix: str = "") -> int:
        """Negative if the prompt does not fit."""
        try:
            return self.input_processor.context - len(self.tokens(query, reply_prefix))
        except ContextLengthExceeded:
            return -1

    def no_room(self, field: str) -> ContextLengthExceeded:
        """The error for a prompt that is too long. It names `field` unless there are examples."""
        field = "examples" if self.shots else field
        advice = "Give fewer or shorter examples" if self.shots else "Shorten the request"
        return self.input_processor.too_long(field, "the reply does not fit", f"{advice}, or lower max_tokens.")
