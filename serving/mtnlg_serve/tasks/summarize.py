"""Summaries. A long text is summarized window by window, and then those summaries are, until one window is left."""

from __future__ import annotations

import re

from mtnlg_serve.engine.messages import SamplingParams
from mtnlg_serve.errors import NOT_SPACE
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.frontend.output_processor import OutputChunk
from mtnlg_serve.tasks.prompts import Prompter
from mtnlg_serve.tasks.rounds import Steps, batched
from mtnlg_serve.tasks.schemas import SummarizeReply, SummarizeRequest
from mtnlg_serve.tasks.windows import MIN_WINDOW_TOKENS, windows

_DEFAULT_MAX_TOKENS = 96
_MIN_COMPRESSION = 4  # A window is at least this many times as long as its summary, so that the passes terminate.
_ONE_LINE = rf"start: / ?{NOT_SPACE}[^\n]*\n?/"  # Unconstrained, a base model often ends the line at once.
_WHOLE_SENTENCES = re.compile(r".*(?:[.!?]['\"\u201d)]?(?=\s|$)|\u3002)", re.DOTALL)


def summarize(input_processor: InputProcessor, params: SummarizeRequest) -> Steps[SummarizeReply]:
    is_chat = input_processor.is_chat_model

    def query(text: str) -> str:
        return f"{text}\n\nSummarize the text above in two or three sentences." if is_chat else text

    def prompt(text: str) -> list[int]:
        return prompter.tokens(query(text))

    shots = [(query(each.text), each.summary) for each in params.examples]
    prompter = Prompter(input_processor, "text", "\n\nTL;DR:", shots)
    room = prompter.room(query(""))
    max_tokens = params.max_tokens or max(1, min(_DEFAULT_MAX_TOKENS, room // _MIN_COMPRESSION))
    if room - max_tokens < MIN_WINDOW_TOKENS:
        raise prompter.no_room("max_tokens")
    stop, grammar = ([], None) if is_chat else (["\n"], _ONE_LINE)
    text = params.text
    while text.strip():
        summaries: list[str] = []
        for parts in batched(windows(prompter, text, prompt, max_tokens, 0.0, "max_tokens")):
            is_whole = len(parts) == 1 and not summaries
            limit = max_tokens if is_whole else min(max_tokens, (room - max_tokens) // _MIN_COMPRESSION)
            sampling = SamplingParams(max_tokens=limit, temperature=0.0, frequency_penalty=0.3, stop=stop)
            chunks = yield [input_processor.generation(part.prompt, sampling, grammar=grammar) for part in parts]
            summaries += map(_whole_sentences, chunks)
        shorter = "\n".join(summaries)
        if len(summaries) == 1:
            return SummarizeReply(summary=shorter)
        text = shorter[: len(text) * 3 // 4]  # Truncates only if the model emits unusually long tokens.
    return SummarizeReply(summary="")


def _whole_sentences(chunk: OutputChunk) -> str:
    whole = _WHOLE_SENTENCES.match(chunk.text) if chunk.finish_reason == "length" else None
    return (whole[0] if whole else chunk.text).strip()
