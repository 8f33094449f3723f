"""Words a task as a document for a base model, or as a conversation for a chat model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.input_processor import InputProcessor


@dataclass(frozen=True)
class Prompter:
    input_processor: InputProcessor
    field: str  # To blame for a prompt that cannot be tokenized.
    cue: str  # What comes before each reply in a document, such as "\nAnswer:".
    shots: Sequence[tuple[str, str]]  # Each example's query and reply.

    def tokens(self, query: str, opening: str = "") -> list[int]:
        """The prompt for `query`, with the reply begun by `opening`."""
        if self.input_processor.is_chat_model:
            turns = [turn for shot in self.shots for turn in zip(("user", "assistant"), shot, strict=True)]
            messages = [{"role": role, "content": content} for role, content in (*turns, ("user", query))]
            return self.input_processor.conversation(messages, self.field, opening=opening)
        examples = "".join(f"{asked}{self.cue} {reply}\n\n" for asked, reply in self.shots)
        return self.input_processor.plain(f"{examples}{query}{self.cue}{opening and ' '}{opening}", self.field)

    def room(self, query: str, opening: str = "") -> int:
        return self.input_processor.context - len(self.tokens(query, opening))

    def no_room(self, field: str) -> BadRequest:
        """`field` is what takes the room, if there are no examples."""
        field = "examples" if self.shots else field
        advice = "Give fewer or shorter examples" if self.shots else "Shorten the request"
        message = f"{field}: the prompt and the reply do not fit, as {self.input_processor.limit}. {advice}"
        return BadRequest(f"{message}, or lower max_tokens.", field)
