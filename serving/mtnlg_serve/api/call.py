"""One client's prompts, from their admission until their last piece has been taken."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from time import monotonic
from typing import Self

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.transport.metrics import Metrics
from mtnlg_serve.engine.messages import Request
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.output_processor import OutputChunk, OutputProcessor, join_pieces


class Call:
    """Leaving its `with` block cancels whatever is unfinished."""

    def __init__(
        self, requests: list[Request], spellings: TokenBytes, metrics: Metrics, drop: Callable[[Call], None]
    ) -> None:
        self.requests, self._metrics, self._drop = requests, metrics, drop
        self.transcript = OutputProcessor(requests, spellings)
        self.prompt_tokens, self.completion_tokens = sum(len(request.prompt) for request in requests), 0
        self._admitted = monotonic()
        self._first_tokens: dict[int, float] = {}  # The time of each request's.
        self._lengths = [0] * len(self.transcript.open)
        self._pieces: list[OutputChunk] = []
        self._error: MtnlgError | None = None
        self._changed = asyncio.Event()
        self._deadline: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._drop(self)

    def set_deadline(self, seconds: float | None, error: MtnlgError) -> None:
        if seconds:
            self._deadline = asyncio.get_running_loop().call_later(seconds, self.fail, error)

    def deliver(self, piece: OutputChunk) -> None:
        self._pieces.append(piece)
        self._changed.set()
        if count := len(piece.tokens):
            self.completion_tokens += count
            self._metrics.generated_tokens += count
            self._lengths[piece.index] += count
            self.note_first_token(piece.request.id, monotonic())
        if piece.finish_reason and (gaps := self._lengths[piece.index] - 1) > 0:
            self._metrics.time_per_token.observe((monotonic() - self._first_tokens[piece.request.id]) / gaps)

    def note_first_token(self, request: int, time: float) -> None:
        if request not in self._first_tokens:
            self._first_tokens[request] = time
            self._metrics.time_to_first_token.observe(time - self._admitted)

    def fail(self, error: MtnlgError) -> None:
        """A call that is finished, and only waits for its reader, keeps its reply."""
        if self.transcript.open:
            self._error = error
            self._changed.set()
        self.close()

    @property
    def usage(self) -> tuple[int, int]:
        return self.prompt_tokens, self.completion_tokens

    @property
    def exhausted(self) -> bool:
        return not (self.transcript.open or self._pieces)

    async def stream(self) -> AsyncIterator[list[OutputChunk]]:
        """All that has come since the last time, so a slow reader gets larger pieces and holds up nobody."""
        while not self.exhausted:
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            pieces, self._pieces = self._pieces, []
            yield join_pieces(pieces)

    async def result(self) -> list[OutputChunk]:
        return join_pieces([piece async for pieces in self.stream() for piece in pieces])
