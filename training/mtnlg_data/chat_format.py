"""Tokenizes conversations with the chat template, as the server does, and marks the tokens that the loss counts."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg.text.chat_template import ChatTemplate
from mtnlg.text.special_tokens import LiteralTokenizer
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.text.tool_calls import with_tools
from mtnlg_data.documents import FIRST_RULES, RULES
from mtnlg_data.records.fields import Fields
from mtnlg_data.records.messages import REASONING_KEYS, Conversation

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
_THINK, _END_THINK = "<think>", "</think>"
_OPEN_THINK = re.compile(rf"{_THINK}\s*\Z")
_PLACEHOLDER = "7c1e9a40d3b6f258"

Example = list[list[int]]  # Lists of ids that alternate: a prompt (not in the loss), then a reply.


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
    def __init__(self, tokenizer: Tokenizer, rules: int = RULES) -> None:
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
        self._end = tokenizer.decode([self.end_id])
        self._anchor = self._literal.reveal(self._end)
        self._rules, self._writes_end = rules, self._end in closing

    def turns(self, conversation: Conversation) -> list[Turn]:
        """Each reply, after the prompt that the server would make for it. A special token's string is that token."""
        messages = list(map(self._with_reasoning, conversation.messages))
        if self._rules == FIRST_RULES:
            messages = self._literal.hide(messages)
        turns = (self._turn(messages[: index + 1], conversation.tools) for index in conversation.replies)
        return [Turn(*map(self._literal.reveal, turn)) for turn in turns]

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
        if self.end_id not in ids or not (self._writes_end or self._rules == FIRST_RULES):
            return [*ids, self.end_id]
        return ids[: len(ids) - ids[::-1].index(self.end_id)]

    def _turn(self, messages: list[Fields], tools: list[Fields]) -> Turn:
        """The last message as a reply, with the reasoning that the template would cut out of it."""
        prompt = self._template.render(*with_tools(self._template, messages[:-1], tools))
        (*before, last), listed = with_tools(self._template, messages, tools)

        def render(message: Fields) -> str:
            return self._template.render([*before, message], listed, add_generation_prompt=False)

        if self._rules == FIRST_RULES:
            return _split(prompt, render(last))
        last = last | {"content": _without_ending(last["content"], self._end)}
        whole, inline = render(last), _with_inline_reasoning(last, self._reasoning_key)
        reasoning, has_reasoning, answer = inline["content"].rpartition(_END_THINK)
        reasoning = reasoning.strip().removeprefix(_THINK).strip()
        is_kept = whole.startswith(prompt) and whole.count(reasoning, len(prompt)) > answer.count(reasoning)
        if is_kept or not has_reasoning:
            return _split(prompt, whole)
        opening, _, closing = render(inline | {"content": _PLACEHOLDER}).partition(_PLACEHOLDER)
        content = inline["content"]
        if _OPEN_THINK.search(prompt):  # The prompt has already begun the reasoning.
            opening, content = prompt, content.lstrip().removeprefix(_THINK).lstrip()
        return _split(prompt, opening + content + closing)

    @cached_property
    def _reasoning_key(self) -> str | None:
        """The key under which the template takes a message's reasoning, if it has one."""
        for key in REASONING_KEYS:
            messages = [_PROBE[0], _PROBE[1] | {key: _PLACEHOLDER}]
            if _PLACEHOLDER in self._template.render(messages, add_generation_prompt=False):
                return key
        return None

    def _with_reasoning(self, message: Fields) -> Fields:
        if "reasoning_content" not in message:
            return message
        if self._reasoning_key is None:
            return _with_inline_reasoning(message, "reasoning_content")
        return message | {self._reasoning_key: message["reasoning_content"]}


def _with_inline_reasoning(message: Fields, key: str | None) -> Fields:
    """With its reasoning at the start of its content, as Qwen and DeepSeek write it."""
    if key not in message:
        return message
    content = message["content"]
    if _END_THINK not in content:
        content = f"{_THINK}\n{message[key].strip()}\n{_END_THINK}\n\n{content}"
    return {name: value for name, value in message.items() if name not in REASONING_KEYS} | {"content": content}


def _without_ending(content: str, end: str) -> str:
    """Some data ends each reply with the end token already. The model must not learn to write two."""
    return content.rstrip().removesuffix(end) if content.rstrip().endswith(end) else content


def _split(prompt: str, whole: str) -> Turn:
    if whole.startswith(prompt):
        return Turn(prompt, whole[len(prompt) :])
    advice = f"Give each reply its reasoning, or at least {_THINK}{_END_THINK}" if _OPEN_THINK.search(prompt) else ""
    raise MtnlgError(
        "the chat template writes a finished reply with another beginning than it gives a new one, so the model "
        f"would be served prompts that it never saw. {advice or 'Use another chat_template.jinja'}."
    )
