"""Multiple choice by likelihood, as in lm-evaluation-harness. Chat models too are asked to continue plain text."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mtnlg_serve.engine.messages import Request
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.frontend.output_processor import OutputChunk
from mtnlg_serve.tasks.rounds import Steps, in_rounds
from mtnlg_serve.tasks.schemas import ChooseReply, ChooseRequest

_NO_QUESTION = "Answer:"
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


def choose(input_processor: InputProcessor, asked: ChooseRequest) -> Steps[ChooseReply]:
    examples = "".join(f"{each.prompt}{_spaced(each.prompt, each.answer)}\n\n" for each in asked.examples)
    requests = [_scoring(input_processor, examples + asked.prompt, asked.choices)]
    if asked.normalize == "unconditional":
        requests.append(_scoring(input_processor, _NO_QUESTION, asked.choices))
    pieces = yield from in_rounds(requests)
    count, totals = len(asked.choices), [total_logprob(piece) for piece in pieces]
    scores = logprobs = totals[:count]
    if asked.normalize == "unconditional":
        scores = [given - alone for given, alone in zip(logprobs, totals[count:], strict=True)]
    elif asked.normalize != "none":
        units = requests[0].endings if asked.normalize == "tokens" else asked.choices
        scores = [logprob / len(each) for logprob, each in zip(logprobs, units, strict=True)]
    best = max(scores)
    weights = [math.exp(score - best) for score in scores]
    return ChooseReply(index=scores.index(best), probabilities=[x / sum(weights) for x in weights], logprobs=logprobs)


def total_logprob(piece: OutputChunk) -> float:
    return sum(max(logprob, _LOWEST_LOGPROB) for logprob, _ in piece.prompt_logprobs)


def _scoring(input_processor: InputProcessor, prompt: str, choices: Sequence[str]) -> Request:
    return input_processor.scoring(prompt, [_spaced(prompt, choice) for choice in choices], "prompt", plain=True)


def _spaced(prompt: str, choice: str) -> str:
    return choice if not prompt or prompt[-1].isspace() or choice[0].isspace() else f" {choice}"
