"""Tokenizing and scoring in bulk: what `mtnlg-eval` asks of a server or an `LLM`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from mtnlg_serve.engine.messages import MAX_CHOICES, Request, SamplingParams
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.frontend.output_processor import OutputChunk
from mtnlg_serve.tasks.choose import total_logprob
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import TaskModel, TaskReply, TaskRequest

_Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, fail_fast=True)]


class TokenizeRequest(TaskRequest):
    """Turns texts of any length into token ids."""

    texts: list[str] = Field(max_length=4096)
    add_special: bool = Field(True, description="Add what the tokenizer puts around a prompt.")


class TokenizeReply(TaskReply):
    """`start_id` is the token that precedes a document."""

    token_ids: list[list[int]]
    start_id: int | None


class Question(TaskModel):
    context: _Ids
    choices: list[_Ids] = Field(min_length=1, max_length=MAX_CHOICES)


class LikelihoodsRequest(TaskRequest):
    """Scores choices after contexts, all as token ids. Each context is computed once."""

    questions: list[Question] = Field(min_length=1, max_length=4096)


class LikelihoodsReply(TaskReply):
    """For each choice of each question: its log-probability, and whether each of its tokens is the likeliest."""

    logprobs: list[list[float]]
    greedy: list[list[bool]]


def tokenize(input_processor: InputProcessor, params: TokenizeRequest) -> Steps[TokenizeReply]:
    yield from ()  # It needs nothing of the engine.
    token_ids = [input_processor.encode(text, "texts", params.add_special) for text in params.texts]
    return TokenizeReply(token_ids=token_ids, start_id=input_processor.start_id)


def likelihoods(input_processor: InputProcessor, params: LikelihoodsRequest) -> Steps[LikelihoodsReply]:
    requests = [_request(input_processor, question) for question in params.questions]
    chunks = iter((yield requests))
    logprobs, greedy = [], []
    for question in params.questions:
        own = [next(chunks) for _ in question.choices]
        logprobs.append(list(map(total_logprob, own)))
        greedy.append(list(map(_is_greedy, question.choices, own)))
    return LikelihoodsReply(logprobs=logprobs, greedy=greedy)


def _request(input_processor: InputProcessor, question: Question) -> Request:
    context, choices = question.context, question.choices
    # A choice's last token is only predicted, so it need not fit in the context.
    if (length := len(context) + max(map(len, choices)) - 1) > input_processor.context:
        raise bad_field(
            "questions", f"one has the model read {length} tokens, and {input_processor.context_limit}. Shorten it."
        )
    for choice in choices:
        input_processor.check_ids(choice, "questions")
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
