"""Reading comprehension: answers from each window of the passage, and keeps the best answer."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from statistics import fmean

from mtnlg_serve.engine.messages import Request, SamplingParams
from mtnlg_serve.errors import NOT_SPACE
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.frontend.output_processor import OutputChunk
from mtnlg_serve.tasks.prompts import Prompter
from mtnlg_serve.tasks.relevance import relevance
from mtnlg_serve.tasks.rounds import Steps, in_rounds
from mtnlg_serve.tasks.schemas import AnswerReply, AnswerRequest
from mtnlg_serve.tasks.spans import answer_by_span
from mtnlg_serve.tasks.windows import Window, windows

_OVERLAP = 0.2
_WINDOW_CHARACTERS = 1000  # About a paragraph. Small models answer far worse from a window that fills their context.
_LONGEST_FOR_SPANS = 16_000  # Characters. The grammar grows with them.
_MOST_CHARACTERS_A_TOKEN = 16  # A passage with more is not worth tokenizing to see whether it fits.
# A span starts and ends at the edge of a word. Scripts from Thai onwards may have no spaces, so any character will do.
_LETTER = r"[^\W\u0e00-\U0010ffff]"
_CHUNK = re.compile(rf"(?:{_LETTER}|[\u0300-\u036f]){{1,40}}|.", re.DOTALL)
# Without examples, small models reply with whole sentences. These show what an answer looks like.
_LESSONS = (
    (
        "The old mill at Harwick was built in 1824 by Thomas Greer. It ground wheat until a flood closed it.",
        "Who built the mill?",
        "Thomas Greer",
    ),
    (
        "Sea otters live along the northern Pacific coast. They feed mainly on sea urchins, and can weigh 45 kg.",
        "What do sea otters mostly eat?",
        "sea urchins",
    ),
    (
        "The club moved to Lisbon after the war. It won its first title in 1962, and its second nine years later.",
        "When did the club first win a title?",
        "1962",
    ),
)
_SHORTEST_FOR_LESSONS = 512


def answer(input_processor: InputProcessor, asked: AnswerRequest) -> Steps[AnswerReply]:
    if input_processor.config.is_encoder:
        return (yield from answer_by_span(input_processor, asked))

    def query(passage: str, question: str) -> str:
        instruction = "\nReply with only the answer, in a few words." if input_processor.is_chat_model else ""
        return f"Passage: {passage}\nQuestion: {question}{instruction}"

    def prompt(passage: str) -> list[int]:
        return prompter.tokens(query(passage, asked.question))

    def request(window: Window) -> Request:
        grammar = _span_grammar(window.text) if asked.extractive else None
        return input_processor.generation(window.prompt, sampling, grammar=grammar)

    shots = [(query(example.context, example.question), example.answer) for example in asked.examples]
    prompter = Prompter(input_processor, "context", "\nShort answer:", shots)
    if not shots:
        taught = replace(prompter, shots=[(query(passage, question), reply) for passage, question, reply in _LESSONS])
        if (
            input_processor.context >= _SHORTEST_FOR_LESSONS
            and taught.room(query("", asked.question)) > input_processor.context // 2 + asked.max_tokens
        ):
            prompter = taught
    sampling = SamplingParams(max_tokens=asked.max_tokens, temperature=0.0, logprobs=True, stop=["\n"])
    longest = _LONGEST_FOR_SPANS if asked.extractive else len(asked.context)
    is_whole = len(asked.context) <= min(longest, input_processor.context * _MOST_CHARACTERS_A_TOKEN) and (
        prompter.room(query(asked.context.strip(), asked.question)) >= asked.max_tokens
    )
    size = None if is_whole else _WINDOW_CHARACTERS
    cut = list(windows(prompter, asked.context, prompt, asked.max_tokens, _OVERLAP, "question", size))
    pieces = yield from in_rounds(map(request, cut))
    merits = list(map(_merit, pieces, relevance(asked.question, [window.text for window in cut])))
    best = merits.index(max(merits))
    return _locate(pieces[best], cut[best])


def _span_grammar(passage: str) -> str:
    chunks = json.dumps({"substring_chunks": _CHUNK.findall(passage)}, ensure_ascii=False)
    return f'start: REPLY\nREPLY: " "? (SPAN & /{NOT_SPACE}[^\\n]*/) "."? "\\n"?\nSPAN: %regex {chunks}'


def _merit(piece: OutputChunk, relevant: float) -> tuple[bool, float]:
    """Confidence alone will not do: a model that finds no answer copies some sentence, and is sure of each token."""
    return bool(piece.text.strip()), 2 * relevant + fmean(logprob for logprob, _ in piece.logprobs)


def _locate(piece: OutputChunk, window: Window) -> AnswerReply:
    text = piece.text.strip()
    if piece.finish_reason == "length" and text not in window.text:
        text = text.removesuffix("\ufffd").rstrip()  # The limit fell inside a character.
    if text.endswith(".") and len(text) > 1 and ("." not in text[:-1] or text not in window.text):
        text = text[:-1].rstrip()
    whole_words = re.search(rf"(?<!{_LETTER}){re.escape(text)}(?!{_LETTER})", window.text)
    place = whole_words.start() if whole_words else window.text.find(text)
    if place < 0 or not text:
        return AnswerReply(answer=text, start=None, end=None)
    return AnswerReply(answer=text, start=window.start + place, end=window.start + place + len(text))
