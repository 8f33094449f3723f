"""Batches an encoder's texts under the token budget. Like the decoder's scheduler, it sees no tensors and no clock."""

from __future__ import annotations

from collections import deque
from itertools import accumulate, islice
from typing import NamedTuple

from mtnlg_serve.engine.messages import Request


class RequestState:
    """A request, with how many of its texts have been scheduled, and their outputs so far."""

    def __init__(self, request: Request) -> None:
        assert request.texts, "an encoder takes only requests with texts"
        self.request, self.texts = request, request.texts
        self.starts = [0, *accumulate(self.texts.lengths)]
        self.num_scheduled = 0
        self.outputs: list[bytes] = []


class ScheduledText(NamedTuple):
    state: RequestState
    tokens: list[int]
    boundary: int  # Where its second segment starts.


class EncoderScheduler:
    """Round-robin over requests, a text at a time, so one with many texts delays another by at most a step."""

    def __init__(self, step_tokens: int, max_running: int) -> None:
        self._step_tokens, self._max_running = step_tokens, max_running
        self._requests: dict[int, RequestState] = {}  # The open ones, oldest first.
        self._queue: deque[RequestState] = deque()  # Those that run, and have texts left to schedule.

    @property
    def idle(self) -> bool:
        return not self._requests

    @property
    def running(self) -> int:
        return min(len(self._requests), self._max_running)

    def is_open(self, request: int) -> bool:
        return request in self._requests

    def add(self, request: Request) -> None:
        self._requests[request.id] = state = RequestState(request)
        if len(self._requests) <= self._max_running:
            self._queue.append(state)

    def remove(self, request: int) -> None:
        if (state := self._requests.get(request)) is None:
            return
        if state.num_scheduled or state in self._queue:  # It was running, so the oldest waiting request starts.
            self._queue.extend(islice(self._requests.values(), self._max_running, self._max_running + 1))
        if state in self._queue:
            self._queue.remove(state)
        del self._requests[request]

    def schedule(self) -> list[ScheduledText]:
        """The next step's texts. The first request whose text does not fit goes first in the step after."""
        batch, token_budget, deferred = [], self._step_tokens, deque[RequestState]()
        while self._queue:
            state = self._queue.popleft()
            start, end = state.starts[state.num_scheduled : state.num_scheduled + 2]
            if end - start > token_budget:
                deferred.append(state)
                continue
            boundary = state.texts.boundaries[state.num_scheduled]
            batch.append(ScheduledText(state, state.request.prompt[start:end], boundary))
            token_budget -= end - start
            state.num_scheduled += 1
            if state.num_scheduled < len(state.texts.lengths):
                self._queue.append(state)
        self._queue = deferred
        return batch
