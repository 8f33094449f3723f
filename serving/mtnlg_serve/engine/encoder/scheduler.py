"""Which texts an encoder reads next. Like the decoder's scheduler, it sees no tensors and no clock."""

from __future__ import annotations

from collections import deque
from itertools import accumulate, islice
from typing import NamedTuple

from mtnlg_serve.engine.messages import Request


class Job:
    """A request, and how far its texts have come."""

    def __init__(self, request: Request) -> None:
        assert request.texts, "an encoder takes only requests with texts"
        self.request, self.texts = request, request.texts
        self.starts = [0, *accumulate(self.texts.lengths)]
        self.planned = 0
        self.outputs: list[bytes] = []


class Text(NamedTuple):
    job: Job
    tokens: list[int]
    boundary: int


class EncoderScheduler:
    """Requests take turns, a text at a time, so one with many texts holds up another for at most a step."""

    def __init__(self, step_tokens: int, most_running: int) -> None:
        self._step_tokens, self._most_running = step_tokens, most_running
        self._jobs: dict[int, Job] = {}  # The open ones, oldest first.
        self._line: deque[Job] = deque()  # Those that run, and have texts left to plan.

    @property
    def idle(self) -> bool:
        return not self._jobs

    @property
    def running(self) -> int:
        return min(len(self._jobs), self._most_running)

    def is_open(self, request: int) -> bool:
        return request in self._jobs

    def add(self, request: Request) -> None:
        self._jobs[request.id] = job = Job(request)
        if len(self._jobs) <= self._most_running:
            self._line.append(job)

    def remove(self, request: int) -> None:
        if (job := self._jobs.get(request)) is None:
            return
        if job.planned or job in self._line:  # It runs, so the oldest that waits gets its place.
            self._line.extend(islice(self._jobs.values(), self._most_running, self._most_running + 1))
        if job in self._line:
            self._line.remove(job)
        del self._jobs[request]

    def plan(self) -> list[Text]:
        """The next step's texts. Whoever finds no room first is the first of the next step."""
        batch, room, passed = [], self._step_tokens, deque[Job]()
        while self._line:
            job = self._line.popleft()
            start, end = job.starts[job.planned : job.planned + 2]
            if end - start > room:
                passed.append(job)
                continue
            batch.append(Text(job, job.request.prompt[start:end], job.texts.boundaries[job.planned]))
            room -= end - start
            job.planned += 1
            if job.planned < len(job.texts.lengths):
                self._line.append(job)
        self._line = passed
        return batch
