"""Reading comprehension by an encoder: the likeliest span over all windows of the passage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated

from mtnlg.text.bert_inputs import LONGEST_ANSWER, WINDOW, AnswerSpan, PairFormat, Window, best_span
from mtnlg_serve.errors import as_bad_request, bad_field
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks import texts
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import MANY, AnswerReply, AnswerRequest, PassageQuestion, TaskReply, TaskRequest
from mtnlg_serve.tasks.tokenize import longest_piece


class AnswersRequest(TaskRequest):
    """Answers many questions at once, each about its own passage."""

    questions: Annotated[list[PassageQuestion], MANY]


class AnswersReply(TaskReply):
    answers: list[AnswerReply]


def answer_by_span(input_processor: InputProcessor, params: AnswerRequest) -> Steps[AnswerReply]:
    if params.examples:
        raise bad_field("examples", "an encoder does not learn from its prompt. Leave them out.")
    if "max_tokens" in params.model_fields_set:
        detail = f"an encoder's answer is a span of up to {LONGEST_ANSWER} tokens. Leave it out."
        raise bad_field("max_tokens", detail)
    (reply,) = yield from _answer(input_processor, [params], in_bulk=False)
    return reply


def answers(input_processor: InputProcessor, params: AnswersRequest) -> Steps[AnswersReply]:
    texts.check_count(input_processor, len(params.questions), "questions")
    return AnswersReply(answers=(yield from _answer(input_processor, params.questions, in_bulk=True)))


def _answer(
    input_processor: InputProcessor, questions: Sequence[PassageQuestion | AnswerRequest], in_bulk: bool
) -> Steps[list[AnswerReply]]:
    field = "questions" if in_bulk else "context"
    pair_format = texts.pair_format(input_processor, min(WINDOW, input_processor.context), field)
    best: dict[int, AnswerSpan] = {}  # By question.

    def windows() -> Iterator[tuple[tuple[int, Window] | None, int]]:
        for index, each in enumerate(questions):
            yield None, (len(each.context) + len(each.question)) // texts.CHARACTERS_PER_TOKEN
            for window in _windows(input_processor, pair_format, each, index if in_bulk else None, field):
                yield (index, window), len(window.pair.ids)

    for pending in texts.window_rounds(windows()):
        yield from _read(input_processor, pending, best, field)
    return [
        AnswerReply(answer=each.context[span.start : span.end], start=span.start, end=span.end)
        for each, span in zip(questions, best.values(), strict=True)
    ]


def _windows(
    input_processor: InputProcessor,
    pair_format: PairFormat,
    asked: PassageQuestion | AnswerRequest,
    index: int | None,
    field: str,
) -> Iterator[Window]:
    def about(part: str, reason: str) -> tuple[str, str]:
        return (part, f"it {reason}") if index is None else (field, f"the {part} of number {index} {reason}")

    windows = pair_format.each_window(asked.question, asked.context, longest_piece(input_processor))
    with as_bad_request(field):
        first = next(windows, None)
    if first is None:
        raise bad_field(*about("context", "has no words. Give some text."))
    if first.pair.dropped:
        room = first.pair.kept[0]
        reason = f"has {room + first.pair.dropped} tokens, and this model takes {room}. Shorten it."
        raise texts.too_long(*about("question", reason))
    yield first
    with as_bad_request(field):
        yield from windows


def _read(
    input_processor: InputProcessor, pending: list[tuple[int, Window]], best: dict[int, AnswerSpan], field: str
) -> Steps[None]:
    """Runs the windows, and keeps each question's likeliest span so far in `best`."""
    pairs = [window.pair for _, window in pending]
    logits = (yield from texts.run_encoder(input_processor, "span", pairs, field)).reshape(-1, 2)
    start = 0
    for index, window in pending:
        span = best_span(window, logits[start : (start := start + len(window.pair.ids))])
        if index not in best or span.score > best[index].score:
            best[index] = span
