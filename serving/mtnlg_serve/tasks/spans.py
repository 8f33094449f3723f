"""Reading comprehension by an encoder: the likeliest span over all windows of the passage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from mtnlg.text.bert_inputs import LONGEST_ANSWER, WINDOW, Window, best_span
from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.chat_template import blaming
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks import texts
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import MANY, AnswerReply, AnswerRequest, PassageQuestion, TaskReply, TaskRequest


class AnswersRequest(TaskRequest):
    """Answers many questions at once, each about its own passage."""

    questions: Annotated[list[PassageQuestion], MANY]


class AnswersReply(TaskReply):
    answers: list[AnswerReply]


def answer_by_span(input_processor: InputProcessor, asked: AnswerRequest) -> Steps[AnswerReply]:
    if asked.examples:
        raise BadRequest("examples: an encoder does not learn from its prompt. Leave them out.", "examples")
    if "max_tokens" in asked.model_fields_set:
        cause = f"an encoder's answer is a span of up to {LONGEST_ANSWER} tokens. Leave it out."
        raise BadRequest(f"max_tokens: {cause}", "max_tokens")
    (reply,) = yield from _answer(input_processor, [asked], in_bulk=False)
    return reply


def answers(input_processor: InputProcessor, asked: AnswersRequest) -> Steps[AnswersReply]:
    texts.check_count(input_processor, len(asked.questions), "questions")
    return AnswersReply(answers=(yield from _answer(input_processor, asked.questions, in_bulk=True)))


def _answer(
    input_processor: InputProcessor, questions: Sequence[PassageQuestion | AnswerRequest], in_bulk: bool
) -> Steps[list[AnswerReply]]:
    field = "questions" if in_bulk else "context"
    layout, replies = (
        texts.pair_format(input_processor, min(WINDOW, input_processor.context), field),
        list[AnswerReply](),
    )
    held: list[tuple[str, list[Window]]] = []  # Only a round's windows: their offsets take much memory.
    room = texts.ROUND_TOKENS
    for place, each in enumerate(questions):
        with blaming(field):
            windows = layout.windows(each.question, each.context)
        _check(windows, place if in_bulk else None)
        held.append((each.context, windows))
        room -= sum(len(window.pair.ids) for window in windows)
        if room <= 0 or place == len(questions) - 1:
            replies += yield from _best_spans(input_processor, held, field)
            held, room = [], texts.ROUND_TOKENS
    return replies


def _check(windows: list[Window], place: int | None) -> None:
    if not windows:
        part, fault = "context", "has no words. Give some text."
    elif (pair := windows[0].pair).dropped:
        room = pair.boundary - 2
        part, fault = "question", f"has {room + pair.dropped} tokens, and this model takes {room}. Shorten it."
    else:
        return
    if place is None:
        raise BadRequest(f"{part}: it {fault}", part)
    raise BadRequest(f"questions: the {part} of number {place} {fault}", "questions")


def _best_spans(
    input_processor: InputProcessor, held: list[tuple[str, list[Window]]], field: str
) -> Steps[list[AnswerReply]]:
    pairs = [window.pair for _, windows in held for window in windows]
    logits, start, replies = (yield from texts.read(input_processor, "span", pairs, field)).reshape(-1, 2), 0, []
    for context, windows in held:
        spans = []
        for window in windows:
            spans.append(best_span(window, logits[start : (start := start + len(window.pair.ids))]))
        best = max(spans, key=lambda span: span.score)
        replies.append(AnswerReply(answer=context[best.start : best.end], start=best.start, end=best.end))
    return replies
