"""Answer, choose, reason and summarize, each written once, with no transport in it.

A task is a generator. It yields a round of engine requests, is sent one joined `Piece` for each of their choices, in
order, and at last returns its reply. A round is one request, or several with at most `rounds.ROUND` choices in all.

    task = TASKS[name]
    request = task.read(body)  # Raises BadRequest. The caller checks `request.model`.
    steps, pieces = task.run(intake, request), None
    while isinstance(outcome := advance(steps, pieces), list):
        pieces = run_to_the_end(outcome)
    return outcome.model_dump()

`advance` may tokenize a long text or compile a grammar, so an event loop calls it in a thread. It raises BadRequest.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mtnlg_serve.api.intake import Intake, read_fields
from mtnlg_serve.api.transcript import Piece
from mtnlg_serve.engine.messages import Request
from mtnlg_serve.tasks import bulk, shapes
from mtnlg_serve.tasks.answer import answer
from mtnlg_serve.tasks.choose import choose
from mtnlg_serve.tasks.reason import reason
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.shapes import TaskReply, TaskRequest
from mtnlg_serve.tasks.summarize import summarize


class Task(NamedTuple):
    request: type[TaskRequest]
    reply: type[TaskReply]
    run: Callable[[Intake, Any], Steps[TaskReply]]

    def read(self, body: Mapping[str, Any]) -> TaskRequest:
        return read_fields(self.request, body)


TASKS = {
    "answer": Task(shapes.AnswerRequest, shapes.AnswerReply, answer),
    "choose": Task(shapes.ChooseRequest, shapes.ChooseReply, choose),
    "reason": Task(shapes.ReasonRequest, shapes.ReasonReply, reason),
    "summarize": Task(shapes.SummarizeRequest, shapes.SummarizeReply, summarize),
    "tokenize": Task(bulk.TokenizeRequest, bulk.TokenizeReply, bulk.tokenize),
    "likelihoods": Task(bulk.LikelihoodsRequest, bulk.LikelihoodsReply, bulk.likelihoods),
}


def advance(steps: Steps[TaskReply], pieces: list[Piece] | None) -> list[Request] | TaskReply:
    """The next round, or the reply. StopIteration is caught here, as it cannot pass through a future."""
    try:
        return next(steps) if pieces is None else steps.send(pieces)
    except StopIteration as end:
        reply: TaskReply = end.value
        return reply
