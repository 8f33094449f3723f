"""Reading comprehension by an encoder: the likeliest span over all windows of the passage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from mtnlg.text.bert_inputs import LONGEST_ANSWER, WINDOW, Window, best_span
from mtnlg_serve.errors import as_bad_request, bad_field
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks import texts
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import MANY, AnswerReply, AnswerRequest, PassageQuestion, TaskReply, TaskRequest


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
    replies: list[AnswerReply] = []
    pending: list[tuple[str, list[Window]]] = []  # Only a round's windows: their offsets take much memory.
    room = texts.ROUND_TOKENS
    for index, each in enumerate(questions):
        with as_bad_request(field):
            windows = pair_format.windows(each.question, each.context)
        _check(windows, index if in_bulk else None)
        pending.append((each.context, windows))
        room -= sum(len(window.pair.ids) for window in windows)
        if room <= 0 or index == len(questions) - 1:
            replies += yield from _best_spans(input_processor, pending, field)
            pending, room = [], texts.ROUND_TOKENS
    return replies


def _check(windows: list[Window], index: int | None) -> None:
    if not windows:
        part, reason = "context", "has no words. Give some text."
    elif (pair := windows[0].pair).dropped:
        room = pair.kept[0]
        part, reason = "question", f"has {room + pair.dropped} tokens, and this model takes {room}. Shorten it."
    else:
        return
    if index is None:
        raise bad_field(part, f"it {reason}")
    raise bad_field("questions", f"the {part} of number {index} {reason}")


def _best_spans(
    input_processor: InputProcessor, pending: list[tuple[str, list[Window]]], field: str
) -> Steps[list[AnswerReply]]:
    pairs = [window.pair for _, windows in pending for window in windows]
    logits = (yield from texts.run_encoder(input_processor, "span", pairs, field)).reshape(-1, 2)
    start, replies = 0, []
    for context, windows in pending:
        spans = []
        for window in windows:
            spans.append(best_span(window, logits[start : (start := start + len(window.pair.ids))]))
        best = max(spans, key=lambda span: span.score)
        replies.append(AnswerReply(answer=context[best.start : best.end], start=best.start, end=best.end))
    return replies
