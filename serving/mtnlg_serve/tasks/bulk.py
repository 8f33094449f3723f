"""Scoring in bulk: what `mtnlg-eval` asks of a server or an `LLM`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import Field

from mtnlg_serve.engine.messages import MAX_CHOICES, Request, SamplingParams
from mtnlg_serve.frontend.cancellation import check_cancelled
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.frontend.output_processor import OutputChunk
from mtnlg_serve.tasks.choose import total_logprob
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import TaskModel, TaskReply, TaskRequest

# Enough to keep the steps full. A round's requests and logprobs are all in memory at once.
_ROUND_CHOICES, _ROUND_TOKENS = 1024, 1 << 16
_Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, fail_fast=True)]


class Question(TaskModel):
    context: _Ids
    choices: list[_Ids] = Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)


class LikelihoodsRequest(TaskRequest):
    """Scores choices after contexts, all as token ids. Each context is computed once."""

    questions: list[Question] = Field(min_length=1, max_length=4096, fail_fast=True)


class LikelihoodsReply(TaskReply):
    """For each choice of each question: its log-probability, and whether each of its tokens is the likeliest."""

    logprobs: list[list[float]]
    greedy: list[list[bool]]


def likelihoods(input_processor: InputProcessor, params: LikelihoodsRequest) -> Steps[LikelihoodsReply]:
    for question in params.questions:
        _check(input_processor, question)
    logprobs, greedy = [], []
    for questions in _rounds(params.questions) if input_processor.is_server else [params.questions]:
        chunks = iter((yield [_request(input_processor, question) for question in questions]))
        for question in questions:
            own = [next(chunks) for _ in question.choices]
            logprobs.append(list(map(total_logprob, own)))
            greedy.append(list(map(_is_greedy, question.choices, own)))
    return LikelihoodsReply(logprobs=logprobs, greedy=greedy)


def _rounds(questions: list[Question]) -> Iterator[list[Question]]:
    start = choices = tokens = 0
    for index, question in enumerate(questions):
        scored = sum(map(len, question.choices))
        if choices and (choices + len(question.choices) > _ROUND_CHOICES or tokens + scored > _ROUND_TOKENS):
            yield questions[start:index]
            start, choices, tokens = index, 0, 0
        choices, tokens = choices + len(question.choices), tokens + scored
    yield questions[start:]


def _check(input_processor: InputProcessor, question: Question) -> None:
    check_cancelled()
    # A choice's last token is only predicted, so it need not fit in the context.
    if (length := len(question.context) + max(map(len, question.choices)) - 1) > input_processor.context:
        raise input_processor.too_long("questions", f"one has the model read {length} tokens")
    for ids in (question.context, *question.choices):
        input_processor.check_ids(ids, "questions")


def _request(input_processor: InputProcessor, question: Question) -> Request:
    context, choices = question.context, question.choices
    shared = 0  # The choices' common prefix is also prefilled once.
    while all(len(choice) > shared + 1 and choice[shared] == choices[0][shared] for choice in choices):
        shared += 1
    request = input_processor.generation(context + choices[0][:shared], SamplingParams(max_tokens=0), field="questions")
    endings = [choice[shared:] for choice in choices]
    return request.model_copy(
        update={"endings": endings, "score_from": len(context), "sampling": SamplingParams(top_logprobs=1)}
    )


def _is_greedy(tokens: Sequence[int], chunk: OutputChunk) -> bool:
    return all(top and top[0][0] == token for token, (_, top) in zip(tokens, chunk.prompt_logprobs, strict=True))
