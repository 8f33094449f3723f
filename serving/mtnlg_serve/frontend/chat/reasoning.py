"""Tells a reply's reasoning from its answer."""

from __future__ import annotations

from bisect import bisect_left
from typing import Literal, NamedTuple

from mtnlg.text.reply_forms import REASONING_FORMS, THINK, ReasoningForm
from mtnlg.text.template_traits import traits_of
from mtnlg_serve.frontend.chat.held_space import SPACE, HeldSpace
from mtnlg_serve.frontend.detokenizer import possible_start
from mtnlg_serve.frontend.input_processor import InputProcessor

_TAIL_TOKENS = 32


class Thinking(NamedTuple):
    """`open`: the prompt has begun the reasoning. `likely`: a reasoning model may begin it. `possible`: another may."""

    form: ReasoningForm
    state: Literal["open", "likely", "possible"]


def thinking_after(input_processor: InputProcessor, prompt: list[int], continued: str | None = None) -> Thinking | None:
    """None if the reply has no reasoning. `continued` is the text of the message that the reply goes on with."""
    tokenizer = input_processor.tokenizer("messages")
    known = traits_of(input_processor.template("messages")).reasoning_form
    # Many models that never reason have the tokens for it, so those tell only which form a model would use.
    form = known or next((form for form in REASONING_FORMS if len(tokenizer.encode(form.closing)) == 1), THINK)
    if continued:
        return Thinking(form, "open") if continued.rfind(form.opening) > continued.rfind(form.closing) else None
    tail = tokenizer.decode(prompt[-_TAIL_TOKENS:]).rstrip()
    if tail.endswith(form.closing):
        return None
    return Thinking(form, "open" if tail.endswith(form.opening) else "likely" if known else "possible")


class ReasoningParser:
    """The result does not depend on how the text is chunked. White space around the reasoning is dropped."""

    def __init__(self, thinking: Thinking, gap: str = SPACE) -> None:
        """`gap` has the characters that may lie between the reasoning and the answer."""
        self._thinking, self._gap = thinking, gap
        self._place = "reasoning" if thinking.state == "open" else "start"
        self._held, self._has_reasoning = "", False
        self._space = HeldSpace()
        self._length = 0
        self._offsets: list[int] = []
        self._tokens = 0

    @property
    def tokens(self) -> int:
        """The tokens of the reasoning so far, with its markers."""
        return len(self._offsets) if self._place == "reasoning" else self._tokens

    def parse(self, text: str, offsets: list[int], last: bool, cut: bool) -> tuple[str, str]:
        """More of the reasoning, and of the answer. `offsets` are where the new tokens start in the reply."""
        if self._place == "answer":
            return "", text
        self._length += len(text)
        self._offsets += offsets
        text, self._held, reasoning = self._held + text, "", ""
        if self._place == "start":
            text = self._start(text, last, cut)
        if self._place == "reasoning":
            reasoning, text = self._reasoning(text, last and not cut)
        if self._place == "gap" and (text := text.lstrip(self._gap)):
            self._place = "answer"
        return reasoning, text

    def _start(self, text: str, last: bool, cut: bool) -> str:
        opening, begun = self._thinking.form.opening, self._space.without_leading(text)
        if begun.startswith(opening):
            self._place = "reasoning"
            return begun[len(opening) :]
        is_cut_marker = bool(cut and begun and self._thinking.state == "likely")
        if opening.startswith(begun) and (is_cut_marker or not last):
            self._held = begun
            return ""
        self._place = "answer"
        return self._space.release() + begun

    def _reasoning(self, text: str, is_whole: bool) -> tuple[str, str]:
        closing = self._thinking.form.closing
        reasoning, ended, rest = text.partition(closing)
        if ended:
            self._place, self._tokens = "gap", bisect_left(self._offsets, self._length - len(rest))
        elif not is_whole:
            safe = possible_start(text, closing)
            reasoning, self._held = text[:safe], text[safe:]
        reasoning = self._space.without_trailing(reasoning)
        if not self._has_reasoning:
            reasoning = reasoning.lstrip(SPACE)
            self._has_reasoning = bool(reasoning)
        return reasoning, rest
