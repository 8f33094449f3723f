"""Summaries. A long text is summarized window by window, and then those summaries are, until one window is left."""

from __future__ import annotations

import re

from mtnlg_serve.engine.messages import SamplingParams
from mtnlg_serve.errors import NOT_SPACE
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.frontend.output_processor import OutputChunk
from mtnlg_serve.tasks.prompts import Prompter
from mtnlg_serve.tasks.rounds import Steps, in_rounds
from mtnlg_serve.tasks.schemas import SummarizeReply, SummarizeRequest
from mtnlg_serve.tasks.windows import FEWEST_TOKENS, windows

_USUAL_TOKENS = 96
_SHRINKAGE = 4  # A window is at least this many times as long as its summary, so that the passes come to an end.
_ONE_LINE = rf"start: / ?{NOT_SPACE}[^\n]*\n?/"  # Left to itself, a base model often ends the line at once.
_WHOLE_SENTENCES = re.compile(r".*(?:[.!?]['\"\u201d)]?(?=\s|$)|\u3002)", re.DOTALL)


def summarize(input_processor: InputProcessor, asked: SummarizeRequest) -> Steps[SummarizeReply]:
    def query(text: str) -> str:
        return (
            f"{text}\n\nSummarize the text above in two or three sentences." if input_processor.is_chat_model else text
        )

    def prompt(text: str) -> list[int]:
        return prompter.tokens(query(text))

    prompter = Prompter(
        input_processor, "text", "\n\nTL;DR:", [(query(each.text), each.summary) for each in asked.examples]
    )
    room = prompter.room(query(""))
    max_tokens = asked.max_tokens or max(1, min(_USUAL_TOKENS, room // _SHRINKAGE))
    if room - max_tokens < FEWEST_TOKENS:
        raise prompter.no_room("max_tokens")
    text = asked.text
    while text.strip():
        cut = list(windows(prompter, text, prompt, max_tokens, 0.0, "max_tokens"))
        limit = max_tokens if len(cut) == 1 else min(max_tokens, (room - max_tokens) // _SHRINKAGE)
        sampling = SamplingParams(
            max_tokens=limit,
            temperature=0.0,
            frequency_penalty=0.3,
            stop=[] if input_processor.is_chat_model else ["\n"],
        )
        grammar = None if input_processor.is_chat_model else _ONE_LINE
        pieces = yield from in_rounds(
            input_processor.generation(each.prompt, sampling, grammar=grammar) for each in cut
        )
        shorter = "\n".join(map(_whole_sentences, pieces))
        if len(cut) == 1:
            return SummarizeReply(summary=shorter)
        text = shorter[: len(text) * 3 // 4]  # Only a model that babbles long tokens is cut here.
    return SummarizeReply(summary="")


def _whole_sentences(piece: OutputChunk) -> str:
    whole = _WHOLE_SENTENCES.match(piece.text) if piece.finish_reason == "length" else None
    return (whole[0] if whole else piece.text).strip()
