"""Multiple choice by likelihood, as in lm-evaluation-harness. Chat models too are asked to continue plain text."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mtnlg_serve.engine.messages import Request
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.frontend.output_processor import LOWEST_LOGPROB, OutputChunk
from mtnlg_serve.tasks.rounds import Steps, in_rounds
from mtnlg_serve.tasks.schemas import ChooseReply, ChooseRequest

_NO_QUESTION = "Answer:"


def choose(input_processor: InputProcessor, params: ChooseRequest) -> Steps[ChooseReply]:
    examples = "".join(f"{each.prompt}{_spaced(each.prompt, each.answer)}\n\n" for each in params.examples)
    requests = [_scoring(input_processor, examples + params.prompt, params.choices)]
    if params.normalize == "unconditional":
        requests.append(_scoring(input_processor, _NO_QUESTION, params.choices))
    chunks = yield from in_rounds(requests)
    count, totals = len(params.choices), [total_logprob(chunk) for chunk in chunks]
    scores = logprobs = totals[:count]
    if params.normalize == "unconditional":
        scores = [given - alone for given, alone in zip(logprobs, totals[count:], strict=True)]
    elif params.normalize != "none":
        units = requests[0].endings if params.normalize == "tokens" else params.choices
        scores = [logprob / len(each) for logprob, each in zip(logprobs, units, strict=True)]
    best = max(scores)
    weights = [math.exp(score - best) for score in scores]
    return ChooseReply(index=scores.index(best), probabilities=[x / sum(weights) for x in weights], logprobs=logprobs)


def total_logprob(chunk: OutputChunk) -> float:
    return sum(max(logprob, LOWEST_LOGPROB) for logprob, _ in chunk.prompt_logprobs)


def _scoring(input_processor: InputProcessor, prompt: str, choices: Sequence[str]) -> Request:
    return input_processor.scoring(prompt, [_spaced(prompt, choice) for choice in choices], "prompt", literal=True)


def _spaced(prompt: str, choice: str) -> str:
    return choice if not prompt or prompt[-1].isspace() or choice[0].isspace() else f" {choice}"
