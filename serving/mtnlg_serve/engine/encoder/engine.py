"""One step of an encoder: take whole texts from all requests, read them without padding, and apply the heads."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections import deque

import torch

from mtnlg.config import ModelConfig
from mtnlg_serve.backends.base import EncoderBackend, EncoderForwardBatch
from mtnlg_serve.backends.pipeline_p2p import Pipe
from mtnlg_serve.engine.encoder.poolers import Poolers
from mtnlg_serve.engine.encoder.scheduler import EncoderScheduler, Text
from mtnlg_serve.engine.engine import agree
from mtnlg_serve.engine.messages import EngineOutput, Request
from mtnlg_serve.engine.scheduler import SchedulerConfig


class EncoderEngine:
    """A worker or an `LLM` drives it as it does an `Engine`. In a pipeline, each stage may have a batch in flight."""

    unreported = 0  # A request has one update, at its end.

    def __init__(
        self,
        backend: EncoderBackend,
        config: ModelConfig,
        limits: SchedulerConfig,
        heads: Poolers | None,
        pipe: Pipe | None,
    ) -> None:
        """Only the last stage has `heads`."""
        self.backend, self._limits, self._heads, self._pipe = backend, limits, heads, pipe
        self._second_segment = int(config.segments > 1)
        self.reset()

    def reset(self) -> None:
        self.scheduler = EncoderScheduler(self._limits.step_tokens, self._limits.max_sequences)
        self._flights: deque[tuple[list[Text], list[bytes] | None]] = deque()  # The outputs, on the last stage.
        self._updates: list[EngineOutput] = []

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._flights

    @property
    def urgent(self) -> bool:
        return bool(self._updates)

    def agree(self, commands: int) -> int:
        return agree(commands, self.backend.group, self._pipe)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def cancel(self, request: int, choice: int | None = None) -> None:
        self.scheduler.remove(request)

    def audit(self) -> None:
        """It has no cache to check."""

    def take_updates(self) -> list[EngineOutput]:
        updates, self._updates = self._updates, []
        return updates

    def step(self) -> None:
        """Start a batch if one can start, or else wait for the oldest."""
        if self._pipe is None:
            batch = self.scheduler.plan()
            self._record(batch, self._read(batch))
        elif len(self._flights) < self._pipe.stages and (batch := self.scheduler.plan()):
            self._flights.append((batch, self._read(batch)))
        else:
            self._record(*self._flights.popleft())

    def _read(self, batch: list[Text]) -> list[bytes] | None:
        pipe, heads = self._pipe, self._heads
        tokens: list[int] = []
        segments: list[int] = []
        rows: list[int] = []
        counts = []
        for text in batch:
            wanted = heads.rows(text) if heads else (0,)
            rows += map(len(tokens).__add__, wanted)
            counts.append(len(wanted))
            tokens += text.tokens
            segments += [0] * text.boundary + [self._second_segment] * (len(text.tokens) - text.boundary)
        hidden: torch.Tensor | None = pipe.receive_hidden(len(tokens)) if pipe and pipe.stage else None
        states = self.backend.read(
            EncoderForwardBatch(tokens, segments, [len(text.tokens) for text in batch], rows), hidden
        )
        outputs = heads.outputs(batch, counts, states) if heads else None
        if pipe and outputs:
            pipe.send_back([b64encode(output).decode() for output in outputs])
        elif pipe:
            pipe.send_hidden(states)
        return outputs

    def _record(self, batch: list[Text], outputs: list[bytes] | None) -> None:
        if outputs is None:
            assert self._pipe
            outputs = list(map(b64decode, self._pipe.receive_back()))
        for (job, _, _), output in zip(batch, outputs, strict=True):
            job.outputs.append(output)
            # It may have been cancelled while the batch was in flight.
            if len(job.outputs) == len(job.texts.lengths) and self.scheduler.is_open(job.request.id):
                self.scheduler.remove(job.request.id)
                values = b64encode(b"".join(job.outputs)).decode()
                self._updates.append(EngineOutput(job.request.id, 0, [], [], [], "stop", values))
