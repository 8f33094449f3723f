"""Batches an encoder's texts under the token budget. Like the decoder's scheduler, it sees no tensors and no clock."""

from __future__ import annotations

from collections import OrderedDict, deque
from itertools import accumulate, islice
from typing import NamedTuple

from mtnlg_serve.engine.messages import Request

_SHORT_CALL = 128  # Tokens.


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


class _Call:
    def __init__(self) -> None:
        self.unscheduled: OrderedDict[RequestState, None] = OrderedDict()  # Its requests that have texts left.
        self.open_requests = self.num_tokens = 0


class EncoderScheduler:
    """Round-robin over calls, a text at a time, so one with many texts delays another by at most a step.

    Short calls get a step to themselves, so that they do not also wait for the long texts beside them. The step after
    it is for all.
    """

    def __init__(self, step_tokens: int, max_running: int) -> None:
        self._step_tokens, self._max_running = step_tokens, max_running
        self._requests: dict[int, RequestState] = {}
        self._calls: dict[int, _Call] = {}  # The open ones, oldest first.
        self._queue: dict[_Call, None] = {}  # Those that run and have texts left, in the order of their turns.
        self._was_for_short_calls = False

    @property
    def idle(self) -> bool:
        return not self._requests

    @property
    def running(self) -> int:
        return min(len(self._calls), self._max_running)

    def is_open(self, request: int) -> bool:
        return request in self._requests

    def add(self, request: Request) -> None:
        self._requests[request.id] = state = RequestState(request)
        call = self._calls.setdefault(request.call_id, _Call())
        call.unscheduled[state] = None
        call.open_requests += 1
        call.num_tokens += len(request.prompt)

    def remove(self, request: int) -> None:
        if (state := self._requests.pop(request, None)) is None:
            return
        call = self._calls[state.request.call_id]
        call.unscheduled.pop(state, None)
        call.open_requests -= 1
        if not call.unscheduled:
            self._queue.pop(call, None)
        if not call.open_requests:
            del self._calls[state.request.call_id]

    def schedule(self) -> list[ScheduledText]:
        """The next step's texts. The first call whose text does not fit goes first in the step after."""
        self._queue |= {call: None for call in islice(self._calls.values(), self._max_running) if call.unscheduled}
        short = [call for call in self._queue if call.num_tokens <= _SHORT_CALL]
        self._was_for_short_calls = 0 < len(short) < len(self._queue) and not self._was_for_short_calls
        turns = deque(short if self._was_for_short_calls else self._queue)
        batch, token_budget = [], self._step_tokens
        while turns:
            call = turns.popleft()
            state = next(iter(call.unscheduled))
            start, end = state.starts[state.num_scheduled : state.num_scheduled + 2]
            if end - start > token_budget:
                continue
            boundary = state.texts.boundaries[state.num_scheduled]
            batch.append(ScheduledText(state, state.request.prompt[start:end], boundary))
            token_budget -= end - start
            state.num_scheduled += 1
            if state.num_scheduled == len(state.texts.lengths):
                del call.unscheduled[state]
            del self._queue[call]
            if call.unscheduled:
                self._queue[call] = None
                turns.append(call)
        return batch
