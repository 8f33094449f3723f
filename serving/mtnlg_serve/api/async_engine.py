"""What HTTP and gRPC share: admits calls, and routes the workers' updates to them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.call import Call
from mtnlg_serve.api.transport.metrics import Metrics
from mtnlg_serve.engine.messages import EngineOutput, Ready, Request, SamplingParams
from mtnlg_serve.errors import BadRequest, Overloaded, Unavailable, UnknownModel
from mtnlg_serve.executor.deployment import Deployment
from mtnlg_serve.executor.worker_pool import WorkerPool
from mtnlg_serve.frontend.capabilities import require
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.input_processor import InputProcessor, Prompt
from mtnlg_serve.frontend.openai.chat import Chat
from mtnlg_serve.tasks import Task, advance
from mtnlg_serve.tasks.schemas import TaskReply

_LONG_INPUT = 8192  # Characters or ids; more would hold up other streams if read on the event loop.


class AsyncEngine:
    def __init__(self, name: str, deployment: Deployment, pool: WorkerPool, max_queue: int) -> None:
        """Make it on the event loop that will use it."""
        self.name, self.config, self._pool = name, deployment.source.config, pool
        self._tokenizer = deployment.source.tokenizer()
        if self._tokenizer is not None:
            self._tokenizer.stop_caching()
        self.spellings = TokenBytes(self._tokenizer)
        self._capacity = deployment.settings.max_sequences + max_queue
        self._open_choices = 0
        self._preparing = 0  # Calls that are being tokenized. Each holds a place, so that their backlog is bounded.
        self._calls: dict[int, Call] = {}  # By request id.
        self._input_processor: InputProcessor | None = None
        self._refusal = "The model is still loading."
        self._closed = False
        self._changed = asyncio.Event()
        self.metrics = Metrics(lambda: pool.load, lambda: self._open_choices)
        loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[Ready] = loop.create_future()
        self.failure: asyncio.Future[MtnlgError] = loop.create_future()
        pool.notify = lambda: loop.call_soon_threadsafe(self._take_events)
        self._take_events()

    @property
    def serving(self) -> bool:
        return self._input_processor is not None

    @property
    def busy(self) -> bool:
        return bool(self._calls or self._preparing)

    async def changes(self) -> AsyncIterator[None]:
        """Yields now, and whenever `serving` may have changed, until the server's end."""
        while True:
            changed, closed = self._changed, self._closed
            yield
            if closed:
                return
            await changed.wait()

    def input_processor(self) -> InputProcessor:
        """Raises `Unavailable` unless the server can answer."""
        if self._input_processor is None:
            raise Unavailable(self._refusal)
        return self._input_processor

    def check_model(self, name: str | None) -> None:
        if name and name != self.name:
            raise UnknownModel(f"model: this server has {self.name!r}, not {name[:100]!r}.", "model")

    async def generate(self, prompts: Sequence[Prompt], sampling: SamplingParams, stream: bool) -> Call:
        input_processor, choices = self.input_processor(), len(prompts) * sampling.n

        def read() -> list[Request]:
            return [input_processor.generation(prompt, sampling, stream) for prompt in prompts]

        self._check_room(choices)
        if sum(map(len, prompts)) <= _LONG_INPUT:
            return self._start(read())
        with self._holding_a_place():
            requests = await asyncio.to_thread(read)
        self._check_room(choices)
        return self._start(requests)

    async def chat(self, chat: Chat) -> Call:
        self.check_model(chat.model)
        input_processor = self.input_processor()
        self._check_room(chat.sampling.n)
        with self._holding_a_place():
            requests = await asyncio.to_thread(chat.requests, input_processor)
        self._check_room(chat.sampling.n)
        return self._start(requests)

    async def perform(self, task: Task, fields: Mapping[str, Any]) -> TaskReply:
        """Once its first round is admitted, neither a full queue nor a drain cuts a task short."""
        require(self.config, task.name)
        asked = task.read(fields)
        self.check_model(asked.model)
        steps, pieces = task.run(self.input_processor(), asked.model_copy(update={"model": self.name})), None
        self._check_room(1)
        while True:
            with self._holding_a_place():
                outcome = await asyncio.to_thread(advance, steps, pieces)
            if not isinstance(outcome, list):
                return outcome
            if pieces is None:
                self._check_room(min(sum(request.choices for request in outcome), self._capacity))
            with self._start(outcome) as call:
                pieces = await call.result()

    def refuse_new_calls(self, reason: str) -> None:
        self._input_processor, self._refusal = None, reason
        self._announce()

    def close(self) -> None:
        """Fail the open calls, for the reason that new ones are refused."""
        self._closed = True
        self._announce()
        for call in set(self._calls.values()):
            call.fail(Unavailable(self._refusal))

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    @contextlib.contextmanager
    def _holding_a_place(self) -> Iterator[None]:
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def _check_room(self, choices: int) -> None:
        if choices > self._capacity:
            raise BadRequest(
                f"n: this call has {choices} choices, and the server holds {self._capacity} at a time. Split it.", "n"
            )
        if self._open_choices + self._preparing + choices > self._capacity:
            raise Overloaded(f"The queue is full: the server holds {self._capacity} choices at a time. Try again soon.")

    def _start(self, requests: list[Request]) -> Call:
        if self._closed:
            raise Unavailable(self._refusal)
        call = Call(requests, self.spellings, self.metrics, self._drop)
        self._open_choices += len(call.transcript.open)
        self._calls |= {request.id: call for request in requests}
        self.metrics.prompt_tokens += call.prompt_tokens
        self._pool.add(requests)
        return call

    def _drop(self, call: Call) -> None:
        if unfinished := [request.id for request in call.requests if self._calls.pop(request.id, None)]:
            self._open_choices -= len(call.transcript.open)
            if call.transcript.open:
                self._pool.cancel([(request, None) for request in unfinished])

    def _take_events(self) -> None:
        while not self._pool.events.empty():
            event = self._pool.events.get()
            if isinstance(event, Ready):
                self._input_processor = InputProcessor(self.config, self._tokenizer, event.context, is_shared=True)
                self.ready.set_result(event)
                self._announce()
            elif isinstance(event, MtnlgError):
                self.refuse_new_calls(str(event))
                self.close()
                self.failure.set_result(event)
            else:
                while self._pool.first_tokens:
                    request, time = self._pool.first_tokens.popleft()
                    if call := self._calls.get(request):
                        call.note_first_token(request, time)
                for update in event:
                    self._route(update)

    def _route(self, update: EngineOutput) -> None:
        if (call := self._calls.get(update.request)) is None:
            return
        try:
            piece = call.transcript.read(update)
        except MtnlgError as error:
            call.fail(error)
            return
        if piece:
            call.deliver(piece)
            if piece.finish_reason:
                self._open_choices -= 1
                if not update.finish_reason:
                    self._pool.cancel([(update.request, update.choice)])
