"""The engine requests of one API call, from admission until the client has read their last chunk."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from time import monotonic
from typing import TypeVar

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.transport.metrics import Metrics
from mtnlg_serve.api.transport.offload import offload
from mtnlg_serve.engine.messages import Request
from mtnlg_serve.errors import TimedOut
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.output_processor import OutputChunk, OutputProcessor, TokenUsage, join_chunks

_Result = TypeVar("_Result")


class RequestGroup(AbstractContextManager["RequestGroup"]):
    """Leaving its `with` block cancels whatever is unfinished."""

    def __init__(
        self, requests: list[Request], token_bytes: TokenBytes, metrics: Metrics, drop: Callable[[RequestGroup], None]
    ) -> None:
        self.requests, self._metrics, self._drop = requests, metrics, drop
        self.output_processor = OutputProcessor(requests, token_bytes)
        self.prompt_tokens, self.completion_tokens = sum(len(request.prompt) for request in requests), 0
        self._admitted = monotonic()
        self._first_token_times: dict[int, float] = {}  # By request id: when its first token came.
        self._cached_tokens: dict[int, int] = {}  # By request id. Later choices find the first one's prompt cached.
        self._lengths = [0] * len(self.output_processor.open)
        self._chunks: list[OutputChunk] = []
        self._error: MtnlgError | None = None
        self._changed = asyncio.Event()
        self._deadline: asyncio.TimerHandle | None = None

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._drop(self)

    def set_deadline(self, seconds: float | None) -> None:
        if seconds:
            error = TimedOut("timeout: the request has taken longer than it allows.")
            self._deadline = asyncio.get_running_loop().call_later(seconds, self.fail, error)

    def deliver(self, chunk: OutputChunk) -> None:
        self._chunks.append(chunk)
        if not self._lengths[chunk.index]:
            known = self._cached_tokens.get(chunk.request.id, chunk.cached_tokens)
            self._cached_tokens[chunk.request.id] = min(known, chunk.cached_tokens)
        self._changed.set()
        if count := len(chunk.tokens):
            self.completion_tokens += count
            self._metrics.generated_tokens += count
            self._lengths[chunk.index] += count
            self.record_first_token(chunk.request.id, monotonic())
        if chunk.finish_reason and (gaps := self._lengths[chunk.index] - 1) > 0:
            self._metrics.time_per_token.observe((monotonic() - self._first_token_times[chunk.request.id]) / gaps)

    def record_first_token(self, request: int, time: float) -> None:
        if request not in self._first_token_times:
            self._first_token_times[request] = time
            self._metrics.time_to_first_token.observe(time - self._admitted)

    def fail(self, error: MtnlgError) -> None:
        """A finished group keeps its reply, even if the client has not read it yet."""
        if self.output_processor.open:
            self._error = error
            self._changed.set()
        self.close()

    @property
    def usage(self) -> TokenUsage:
        return TokenUsage(self.prompt_tokens, self.completion_tokens, sum(self._cached_tokens.values()))

    @property
    def exhausted(self) -> bool:
        return not (self.output_processor.open or self._chunks)

    async def stream(self) -> AsyncIterator[list[OutputChunk]]:
        """Yields all output since the last yield, so a slow client gets larger chunks and blocks nobody."""
        while not self.exhausted:
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            chunks, self._chunks = self._chunks, []
            yield join_chunks(chunks)

    async def build(self, work: Callable[[], _Result]) -> _Result:
        """Runs what turns the latest chunks into a reply, in a thread if they are large."""
        return await offload(work)

    async def result(self) -> list[OutputChunk]:
        return join_chunks([chunk async for chunks in self.stream() for chunk in chunks])
