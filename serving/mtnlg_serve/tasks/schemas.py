"""The tasks' request and reply schemas, which HTTP, gRPC and `LLM` share."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from mtnlg_serve.engine.messages import MAX_CHOICES
from mtnlg_serve.errors import NOT_SPACE

Normalization = Literal["none", "tokens", "characters", "unconditional"]

MAX_TEXT_CHARACTERS = 1_000_000  # Tokenizing a character takes hundreds of bytes.
_Document = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS, pattern=NOT_SPACE)]
_Text = Annotated[str, Field(max_length=100_000, pattern=NOT_SPACE)]
_Choices = Annotated[list[_Text], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)]
_MAX_EXAMPLES = 64

MAX_TEXTS = 2048  # In one call to a server's encoder. `LLM` takes any number, so the tasks check this.
MANY = Field(min_length=1, fail_fast=True, json_schema_extra={"maxItems": MAX_TEXTS})
ManyTexts = Annotated[list[str], MANY]
_CUT = "Cut what the model cannot read, instead of refusing it. By default, only a sentence-transformers model does."
Truncate = Annotated[bool | None, Field(description=_CUT)]


class TaskModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


class TaskRequest(TaskModel):
    model: str | None = None


class TaskReply(TaskModel):
    pass


class PassageQuestion(TaskModel):
    context: _Document
    question: _Text


class AnswerExample(TaskModel):
    context: _Text
    question: _Text
    answer: _Text


class AnswerRequest(TaskRequest):
    """Answers a question about a passage of any length."""

    context: _Document
    question: _Text
    extractive: bool = Field(False, description="Hold the answer to a span of the context, as an encoder does.")
    examples: list[AnswerExample] = Field([], max_length=_MAX_EXAMPLES, fail_fast=True)
    max_tokens: int = Field(32, ge=1, le=1024)


class AnswerReply(TaskReply):
    """`context[start:end]` is the answer, counting Unicode code points. Both are null if it is not in the context."""

    answer: str
    start: int | None
    end: int | None


class ChooseExample(TaskModel):
    prompt: _Text
    answer: _Text


class ChooseRequest(TaskRequest):
    """Weighs each choice as the continuation of a prompt."""

    prompt: str = Field(max_length=MAX_TEXT_CHARACTERS)
    choices: _Choices
    normalize: Normalization = "none"
    examples: list[ChooseExample] = Field([], max_length=_MAX_EXAMPLES, fail_fast=True)


class ChooseReply(TaskReply):
    """`probabilities` sum to 1. `logprobs` are the model's own, before any normalisation."""

    index: int
    probabilities: list[float]
    logprobs: list[float]


class ReasonExample(TaskModel):
    question: _Text
    steps: list[_Text] = Field(min_length=1, max_length=64, fail_fast=True)
    answer: _Text


class ReasonRequest(TaskRequest):
    """Samples step-by-step solutions, and takes a vote on their final answers."""

    question: _Text
    choices: _Choices | None = None
    samples: int = Field(5, ge=1, le=MAX_CHOICES)
    examples: list[ReasonExample] = Field([], max_length=_MAX_EXAMPLES, fail_fast=True)
    max_tokens: int | None = Field(
        None, ge=1, description="Of each solution. By default 256 (4,096 for a reasoning model), or what fits."
    )
    temperature: float = Field(0.7, ge=0, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)


class ReasonReply(TaskReply):
    """The commonest answer, the lines of one solution that voted for it, and how many voted for each answer."""

    answer: str
    steps: list[str]
    votes: dict[str, int]
    reached: bool = Field(description="Whether `steps` end in `answer`. If not, no solution's did.")


class SummarizeExample(TaskModel):
    text: _Text
    summary: _Text


class SummarizeRequest(TaskRequest):
    """Summarizes a text of any length."""

    text: _Document
    examples: list[SummarizeExample] = Field([], max_length=_MAX_EXAMPLES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1, description="By default 96, or what fits.")


class SummarizeReply(TaskReply):
    summary: str
