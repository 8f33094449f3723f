"""The engine's asyncio client, shared by HTTP and gRPC: admission control, and dispatch of the workers' outputs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.request_group import RequestGroup
from mtnlg_serve.api.transport.metrics import Metrics
from mtnlg_serve.api.transport.statuses import escape_surrogates
from mtnlg_serve.engine.messages import EngineOutput, Ready, Request, SamplingParams
from mtnlg_serve.errors import Overloaded, Unavailable, UnknownModel, bad_field
from mtnlg_serve.executor.deployment import Deployment
from mtnlg_serve.executor.worker_pool import WorkerPool
from mtnlg_serve.frontend.capabilities import require_task
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.input_processor import InputProcessor, Prompt
from mtnlg_serve.frontend.openai.chat import ChatHandler
from mtnlg_serve.frontend.sampling_defaults import SamplingDefaults
from mtnlg_serve.tasks.registry import Task, advance
from mtnlg_serve.tasks.schemas import TaskReply

_LONG_INPUT = 8192  # Characters or ids; tokenizing more on the event loop would stall other streams.
_Result = TypeVar("_Result")


class AsyncEngine:
    def __init__(self, name: str, deployment: Deployment, pool: WorkerPool, max_queue: int) -> None:
        """Create it on the event loop that will use it."""
        self.name, self.config, self._pool = escape_surrogates(name), deployment.source.config, pool
        self.warning = SamplingDefaults(self.config).warning
        self.commit = deployment.source.commit
        self._tokenizer = deployment.source.tokenizer()
        if self._tokenizer is not None:
            self._tokenizer.stop_caching()
        self.token_bytes = TokenBytes(self._tokenizer)
        self._capacity = deployment.settings.max_sequences + max_queue
        self._open_choices = 0
        self._preparing = 0  # Calls that are being tokenized. Each takes a queue slot, which bounds their backlog.
        self._groups: dict[int, RequestGroup] = {}  # By request id.
        self._input_processor: InputProcessor | None = None
        self._unavailable_reason = "The model is still loading."
        self._closed = False
        self._changed = asyncio.Event()
        self.metrics = Metrics(lambda: pool.load, lambda: self._open_choices)
        loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[Ready] = loop.create_future()
        self.failure: asyncio.Future[MtnlgError] = loop.create_future()
        pool.notify = lambda: loop.call_soon_threadsafe(self._drain_events)
        self._drain_events()

    @property
    def serving(self) -> bool:
        return self._input_processor is not None

    @property
    def busy(self) -> bool:
        return bool(self._groups or self._preparing)

    async def changes(self) -> AsyncIterator[None]:
        """Yields now, and whenever `serving` may have changed, until shutdown."""
        while True:
            changed, closed = self._changed, self._closed
            yield
            if closed:
                return
            await changed.wait()

    def input_processor(self) -> InputProcessor:
        """Raises `Unavailable` unless the server can answer."""
        if self._input_processor is None:
            raise Unavailable(self._unavailable_reason)
        return self._input_processor

    def check_model(self, name: str | None) -> None:
        if name and name != self.name:
            raise UnknownModel(f"model: this server has {self.name!r}, not {name[:100]!r}.", "model")

    async def generate(self, prompts: Sequence[Prompt], sampling: SamplingParams, stream: bool) -> RequestGroup:
        input_processor = self.input_processor()

        def build() -> list[Request]:
            return [input_processor.generation(prompt, sampling, stream, model_defaults=True) for prompt in prompts]

        return await self._admit(build, len(prompts) * sampling.n, in_thread=sum(map(len, prompts)) > _LONG_INPUT)

    async def chat(self, chat: ChatHandler) -> RequestGroup:
        self.check_model(chat.model)
        return await self._admit(partial(chat.requests, self.input_processor()), chat.sampling.n, in_thread=True)

    async def run_task(self, task: Task, fields: Mapping[str, Any]) -> TaskReply:
        """Once its first round is admitted, neither a full queue nor a drain interrupts a task."""
        require_task(self.config, task.name)
        params = task.read(fields)
        self.check_model(params.model)
        steps, chunks = task.run(self.input_processor(), params.model_copy(update={"model": self.name})), None
        self._check_capacity(1)
        while True:
            outcome = await self._prepare_in_thread(partial(advance, steps, chunks))
            if not isinstance(outcome, list):
                return outcome
            if chunks is None:
                self._check_capacity(min(sum(request.choices for request in outcome), self._capacity))
            with self._start(outcome) as group:
                chunks = await group.result()

    def refuse_new_calls(self, reason: str) -> None:
        self._input_processor, self._unavailable_reason = None, reason
        self._notify_change()

    def close(self) -> None:
        """Fails the open calls, with the reason given to `refuse_new_calls`."""
        self._closed = True
        self._notify_change()
        for group in set(self._groups.values()):
            group.fail(Unavailable(self._unavailable_reason))

    def _notify_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _prepare_in_thread(self, work: Callable[[], _Result]) -> _Result:
        self._preparing += 1
        try:
            return await asyncio.to_thread(work)
        finally:
            self._preparing -= 1

    async def _admit(self, build: Callable[[], list[Request]], choices: int, in_thread: bool) -> RequestGroup:
        self._check_capacity(choices)
        if not in_thread:
            return self._start(build())
        requests = await self._prepare_in_thread(build)
        self._check_capacity(choices)
        return self._start(requests)

    def _check_capacity(self, choices: int) -> None:
        if choices > self._capacity:
            raise bad_field(
                "n", f"this call has {choices} choices, and the server holds {self._capacity} at a time. Split it."
            )
        if self._open_choices + self._preparing + choices > self._capacity:
            raise Overloaded(f"The queue is full: the server holds {self._capacity} choices at a time. Try again soon.")

    def _start(self, requests: list[Request]) -> RequestGroup:
        if self._closed:
            raise Unavailable(self._unavailable_reason)
        group = RequestGroup(requests, self.token_bytes, self.metrics, self._drop)
        self._open_choices += len(group.output_processor.open)
        self._groups |= {request.id: group for request in requests}
        self.metrics.prompt_tokens += group.prompt_tokens
        self._pool.add(requests)
        return group

    def _drop(self, group: RequestGroup) -> None:
        if unfinished := [request.id for request in group.requests if self._groups.pop(request.id, None)]:
            self._open_choices -= len(group.output_processor.open)
            if group.output_processor.open:
                self._pool.cancel([(request, None) for request in unfinished])

    def _drain_events(self) -> None:
        while not self._pool.events.empty():
            event = self._pool.events.get()
            if isinstance(event, Ready):
                self._input_processor = InputProcessor(self.config, self._tokenizer, event.context, is_server=True)
                self.ready.set_result(event)
                self._notify_change()
            elif isinstance(event, MtnlgError):
                self.refuse_new_calls(str(event))
                self.close()
                self.failure.set_result(event)
            else:
                while self._pool.first_tokens:
                    request, time = self._pool.first_tokens.popleft()
                    if group := self._groups.get(request):
                        group.record_first_token(request, time)
                for output in event:
                    self._dispatch(output)

    def _dispatch(self, output: EngineOutput) -> None:
        if (group := self._groups.get(output.request)) is None:
            return
        try:
            chunk = group.output_processor.process(output)
        except MtnlgError as error:
            group.fail(error)
            return
        if chunk:
            group.deliver(chunk)
            if chunk.finish_reason:
                self._open_choices -= 1
                if not output.finish_reason:
                    self._pool.cancel([(output.request, output.choice)])
