"""Reading comprehension: answers from each window of the passage, and keeps the best answer."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from mtnlg_serve.engine.messages import Request, SamplingParams
from mtnlg_serve.errors import NOT_SPACE
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.frontend.output_processor import OutputChunk
from mtnlg_serve.tasks.prompts import Prompter
from mtnlg_serve.tasks.relevance import relevance, sentence_around
from mtnlg_serve.tasks.rounds import Steps, batched
from mtnlg_serve.tasks.schemas import AnswerReply, AnswerRequest
from mtnlg_serve.tasks.spans import answer_by_span
from mtnlg_serve.tasks.windows import Window, windows

_OVERLAP = 0.2
_WINDOW_CHARACTERS = 1000  # About a paragraph. Small models answer far worse from a window that fills their context.
_MAX_EXTRACTIVE_CHARACTERS = 16_000  # The grammar grows with them.
_MAX_CHARACTERS_PER_TOKEN = 16  # A passage with more is not worth tokenizing to see whether it fits.
# A span starts and ends at the edge of a word. Scripts from Thai onwards may have no spaces, so any character will do.
_LETTER = r"[^\W\u0e00-\U0010ffff]"
_SPAN_UNIT = re.compile(rf"(?:{_LETTER}|[\u0300-\u036f]){{1,40}}|.", re.DOTALL)
# Without examples, small models reply with whole sentences. These show what an answer looks like.
_DEFAULT_SHOTS = (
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
_MIN_CONTEXT_FOR_SHOTS = 512
_MAX_OCCURRENCES = 1000  # Of an answer, that are compared.


class _Found(NamedTuple):
    """One window's answer."""

    answer: str
    mean_logprob: float
    passage: str
    start: int


def answer(input_processor: InputProcessor, params: AnswerRequest) -> Steps[AnswerReply]:
    if input_processor.config.is_encoder:
        return (yield from answer_by_span(input_processor, params))

    def query(passage: str, question: str) -> str:
        instruction = "\nReply with only the answer, in a few words." if input_processor.is_chat_model else ""
        return f"Passage: {passage}\nQuestion: {question}{instruction}"

    def prompt(passage: str) -> list[int]:
        return prompter.tokens(query(passage, params.question))

    def request(window: Window) -> Request:
        grammar = _span_grammar(window.text) if params.extractive else None
        return input_processor.generation(window.prompt, sampling, grammar=grammar)

    shots = [(query(example.context, example.question), example.answer) for example in params.examples]
    prompter = Prompter(input_processor, "context", "\nShort answer:", shots)
    if not shots and input_processor.context >= _MIN_CONTEXT_FOR_SHOTS:
        few_shot = replace(prompter, shots=[(query(*asked), reply) for *asked, reply in _DEFAULT_SHOTS])
        if few_shot.room(query("", params.question)) > input_processor.context // 2 + params.max_tokens:
            prompter = few_shot
    sampling = SamplingParams(max_tokens=params.max_tokens, temperature=0.0, logprobs=True, stop=["\n"])
    longest = _MAX_EXTRACTIVE_CHARACTERS if params.extractive else len(params.context)
    fits = len(params.context) <= min(longest, input_processor.context * _MAX_CHARACTERS_PER_TOKEN) and (
        prompter.room(query(params.context.strip(), params.question)) >= params.max_tokens
    )
    # Each window repeats the examples and the question, so it is not much shorter than they are.
    repeated = input_processor.context - prompter.room(query("", params.question))
    size = None if fits else max(_WINDOW_CHARACTERS, min(2 * repeated, longest))
    found: list[_Found] = []
    for parts in batched(windows(prompter, params.context, prompt, params.max_tokens, _OVERLAP, "question", size)):
        chunks = yield list(map(request, parts))
        found += map(_read, chunks, parts)
    scores = list(map(_score, found, relevance(params.question, [each.passage for each in found])))
    best = found[scores.index(max(scores))]
    return _locate(params.question, [best, *(x for x in found if x.answer == best.answer and x is not best)])


def _span_grammar(passage: str) -> str:
    chunks = json.dumps({"substring_chunks": _SPAN_UNIT.findall(passage)}, ensure_ascii=False)
    return f'start: REPLY\nREPLY: " "? (SPAN & /{NOT_SPACE}[^\\n]*/) "."? "\\n"?\nSPAN: %regex {chunks}'


def _read(chunk: OutputChunk, window: Window) -> _Found:
    text = chunk.text.strip()
    if chunk.finish_reason == "length" and text not in window.text:
        text = text.removesuffix("\ufffd").rstrip()  # The limit fell inside a character.
    if text.endswith(".") and len(text) > 1 and ("." not in text[:-1] or text not in window.text):
        text = text[:-1].rstrip()
    return _Found(text, fmean(logprob for logprob, _ in chunk.logprobs), window.text, window.start)


def _score(found: _Found, relevant: float) -> tuple[bool, float]:
    """Logprobs alone are not enough: a model that finds no answer copies some sentence, with high confidence."""
    return bool(found.answer), 2 * relevant + found.mean_logprob


def _locate(question: str, agreeing: list[_Found]) -> AnswerReply:
    """Of the answer's occurrences in the windows that gave it, the one whose sentence is most like the question."""
    text = agreeing[0].answer
    for pattern in (rf"(?<!{_LETTER}){re.escape(text)}(?!{_LETTER})", re.escape(text)) if text else ():
        matches = ((each, match) for each in agreeing for match in re.finditer(pattern, each.passage))
        if places := list(islice(matches, _MAX_OCCURRENCES)):
            scores = relevance(question, [sentence_around(each.passage, *match.span()) for each, match in places])
            each, match = places[scores.index(max(scores))]
            return AnswerReply(answer=text, start=each.start + match.start(), end=each.start + match.end())
    return AnswerReply(answer=text, start=None, end=None)
