"""Tokenizes conversations with the chat template, as the server does, and marks the tokens that the loss counts."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg.text.chat_template import ChatTemplate
from mtnlg.text.special_tokens import LiteralTokenizer
from mtnlg.text.tokenizer import Tokenizer

# For base models. It needs no new token, and a reply begins a line, so it has no leading space.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize + ':\\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + eos_token }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '\\n\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_PROBE = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Quite ready"}]

Example = list[list[int]]  # Lists of ids that alternate: a prompt (not in the loss), then a reply.


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    replies: list[int]  # Indices of the messages to train on.


class Turn(NamedTuple):
    prompt: str
    reply: str


def with_chat_template(tokenizer: Tokenizer) -> Tokenizer:
    """A chat model's tokenizer as it is, and a base model's with a plain template."""
    if tokenizer.chat_template:
        return tokenizer
    expects_bos = tokenizer.encode("", add_special=True)[:1] == [tokenizer.bos_id]
    return tokenizer.with_chat_template("{{ bos_token }}" * expects_bos + _PLAIN_TEMPLATE)


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.eos_id is None:
            raise MtnlgError("The tokenizer has no token to end replies with. Set eos_token in tokenizer_config.json.")
        self.tokenizer = tokenizer = with_chat_template(tokenizer)
        self._literal = LiteralTokenizer(tokenizer)
        self._template = ChatTemplate(self._literal.settings)
        roles = {role: token for role, token in self._literal.settings.items() if role.endswith("_token")}
        recorded = json.dumps([tokenizer.chat_template, roles], sort_keys=True)
        self.fingerprint = hashlib.sha256(recorded.encode()).hexdigest()[:32]
        # A base model may ship a template whose turns end with another token than its documents do.
        closing = self._template.render(_PROBE, add_generation_prompt=False).rpartition(_PROBE[1]["content"])[2]
        self.end_id: int = next(filter(tokenizer.is_special, tokenizer.encode(closing)), tokenizer.eos_id or 0)
        self._anchor = self._literal.reveal(tokenizer.decode([self.end_id]))

    def turns(self, conversation: Conversation) -> list[Turn]:
        """Each reply, after the prompt that the server would make for it."""
        messages, turns = self._literal.hide(conversation.messages), []
        for index in conversation.replies:
            prompt = self._literal.reveal(self._template.render(messages[:index]))
            whole = self._literal.reveal(self._template.render(messages[: index + 1], add_generation_prompt=False))
            if not whole.startswith(prompt):
                raise MtnlgError(
                    "the chat template writes a finished reply with another beginning than it gives a new one, so "
                    "the model would be served prompts that it never saw. Use another chat_template.jinja."
                )
            turns.append(Turn(prompt, whole[len(prompt) :]))
        return turns

    def examples(self, conversations: Sequence[list[Turn]]) -> Iterator[Example]:
        """One example per conversation, or several if the template rewrites earlier turns in later prompts."""
        texts = [text for turns in conversations for turn in turns for text in (turn.prompt, turn.prompt + turn.reply)]
        encoded = iter(self._literal.encode_batch(texts))
        for turns in conversations:
            runs: Example = []
            so_far: list[int] = []
            for turn in turns:
                prompt = next(encoded)
                reply = self._reply(turn, prompt, next(encoded))
                if prompt[: len(so_far)] != so_far:
                    yield runs
                    runs, so_far = [], []
                runs += [prompt[len(so_far) :], reply]
                so_far = prompt + reply
            yield runs

    def _reply(self, turn: Turn, prompt: list[int], whole: list[int]) -> list[int]:
        """Up to the end token: the model is never asked for what the template adds after that."""
        if whole[: len(prompt)] == prompt:
            ids = whole[len(prompt) :]
        else:  # A token crosses the boundary. The anchor stops the tokenizer from adding a leading space.
            ids = self._literal.encode_batch([self._anchor + turn.reply])[0][1:]
        if self.end_id not in ids:
            return [*ids, self.end_id]
        return ids[: len(ids) - ids[::-1].index(self.end_id)]
