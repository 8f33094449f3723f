"""What HTTP and gRPC share: admits calls, and routes the workers' updates to them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from time import monotonic
from typing import Self

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.intake import Intake, Prompt
from mtnlg_serve.api.metrics import Metrics
from mtnlg_serve.api.text import Spellings
from mtnlg_serve.api.transcript import Piece, Transcript, join_pieces
from mtnlg_serve.engine.deployment import Deployment
from mtnlg_serve.engine.messages import Ready, Request, Sampling, Update
from mtnlg_serve.engine.pool import WorkerPool
from mtnlg_serve.errors import BadRequest, NumericalFault, Overloaded, Unavailable, UnknownModel

_LONG_INPUT = 8192  # Characters or ids; more would hold up other streams if read on the event loop.


class Call:
    """One client's prompts. Leaving its `with` block cancels whatever is unfinished."""

    def __init__(self, service: Service, requests: list[Request]) -> None:
        self._service, self.requests = service, requests
        self.transcript = Transcript(requests, service.spellings)
        self.prompt_tokens, self.completion_tokens = sum(len(request.prompt) for request in requests), 0
        self._admitted = monotonic()
        self._first_tokens: dict[int, float] = {}  # The time of each request's.
        self._lengths = [0] * len(self.transcript.open)
        self._pieces: list[Piece] = []
        self._error: MtnlgError | None = None
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._service.drop(self)

    def deliver(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self._changed.set()
        if count := len(piece.tokens):
            self.completion_tokens += count
            self._service.metrics.generated_tokens += count
            self._lengths[piece.index] += count
            self.note_first_token(piece.request.id, monotonic())
        if piece.finish_reason and (gaps := self._lengths[piece.index] - 1) > 0:
            self._service.metrics.time_per_token.observe((monotonic() - self._first_tokens[piece.request.id]) / gaps)

    def note_first_token(self, request: int, time: float) -> None:
        if request not in self._first_tokens:
            self._first_tokens[request] = time
            self._service.metrics.time_to_first_token.observe(time - self._admitted)

    def fail(self, error: MtnlgError) -> None:
        self._error = error
        self._changed.set()
        self._service.drop(self)

    @property
    def exhausted(self) -> bool:
        return not (self.transcript.open or self._pieces or self._error)

    async def stream(self) -> AsyncIterator[list[Piece]]:
        """All that has come since the last time, so a slow reader gets larger pieces and holds up nobody."""
        while not self.exhausted:
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            pieces, self._pieces = self._pieces, []
            yield join_pieces(pieces)

    async def result(self) -> list[Piece]:
        return join_pieces([piece async for pieces in self.stream() for piece in pieces])


class Service:
    def __init__(self, name: str, deployment: Deployment, pool: WorkerPool, max_queue: int) -> None:
        """Make it on the event loop that will use it."""
        self.name, self._config, self._pool = name, deployment.source.config, pool
        self._tokenizer = deployment.source.tokenizer()
        self.spellings = Spellings(self._tokenizer)
        self._capacity = deployment.settings.max_sequences + max_queue
        self._open_choices = 0
        self.metrics = Metrics(lambda: pool.load, lambda: self._open_choices)
        self._calls: dict[int, Call] = {}  # By request id.
        self._intake: Intake | None = None
        self._refusal = "The model is still loading."
        loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[Ready] = loop.create_future()
        self.failure: asyncio.Future[MtnlgError] = loop.create_future()
        pool.notify = lambda: loop.call_soon_threadsafe(self._take_events)
        self._take_events()

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def intake(self) -> Intake:
        """Raises `Unavailable` unless the server can answer."""
        if self._intake is None:
            raise Unavailable(self._refusal)
        return self._intake

    def check_model(self, name: str | None) -> None:
        if name and name != self.name:
            raise UnknownModel(f"model: this server has {self.name!r}, not {name[:100]!r}.", "model")

    async def generate(self, prompts: Sequence[Prompt], sampling: Sampling, stream: bool) -> Call:
        intake, choices = self.intake(), len(prompts) * sampling.n

        def read() -> list[Request]:
            return [intake.generation(prompt, sampling, stream) for prompt in prompts]

        self._check_room(choices)
        requests = await asyncio.to_thread(read) if sum(map(len, prompts)) > _LONG_INPUT else read()
        return self._start(requests)

    def drop(self, call: Call) -> None:
        if unfinished := [request.id for request in call.requests if self._calls.pop(request.id, None)]:
            self._open_choices -= len(call.transcript.open)
            if call.transcript.open:
                self._pool.cancel([(request, None) for request in unfinished])

    def refuse_new_calls(self, reason: str) -> None:
        self._intake, self._refusal = None, reason

    def fail_open_calls(self) -> None:
        for call in set(self._calls.values()):
            call.fail(Unavailable(self._refusal))

    def _check_room(self, choices: int) -> None:
        self.intake()
        if choices > self._capacity:
            raise BadRequest(
                f"n: this call has {choices} choices, and the server holds {self._capacity} at a time. Split it.", "n"
            )
        if self._open_choices + choices > self._capacity:
            raise Overloaded(f"The queue is full: the server holds {self._capacity} choices at a time. Try again soon.")

    def _start(self, requests: list[Request]) -> Call:
        call = Call(self, requests)
        self._check_room(len(call.transcript.open))
        self._open_choices += len(call.transcript.open)
        self._calls |= {request.id: call for request in requests}
        self.metrics.prompt_tokens += call.prompt_tokens
        self._pool.add(requests)
        return call

    def _take_events(self) -> None:
        while not self._pool.events.empty():
            event = self._pool.events.get()
            if isinstance(event, Ready):
                self._intake = Intake(self._config, self._tokenizer, event.context)
                self.ready.set_result(event)
            elif isinstance(event, MtnlgError):
                self.refuse_new_calls(str(event))
                self.fail_open_calls()
                self.failure.set_result(event)
            else:
                while self._pool.first_tokens:
                    request, time = self._pool.first_tokens.popleft()
                    if call := self._calls.get(request):
                        call.note_first_token(request, time)
                for update in event:
                    self._route(update)

    def _route(self, update: Update) -> None:
        if (call := self._calls.get(update.request)) is None:
            return
        try:
            piece = call.transcript.read(update)
        except NumericalFault as error:
            call.fail(error)
            return
        if piece:
            call.deliver(piece)
            if piece.finish_reason:
                self._open_choices -= 1
                if not update.finish_reason:
                    self._pool.cancel([(update.request, update.choice)])
