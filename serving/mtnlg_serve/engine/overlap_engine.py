"""An engine that plans and queues a step while the device still runs the one before.

The tokens drawn in that earlier step reach the later one without leaving the device. So a sequence may run one step
past its stop token; that step's result is dropped.
"""

from __future__ import annotations

import math
from itertools import accumulate

import torch

from mtnlg.loader import ModelSource
from mtnlg_serve.backends.base import DeviceBackend, DeviceLogits, PendingTokens
from mtnlg_serve.engine.batch_builder import Plan, build_batch
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.sampling.sampler import Pick, draw_for
from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits
from mtnlg_serve.engine.scheduler import SchedulerConfig
from mtnlg_serve.engine.sequence import Sequence


class _Drawn:
    """A token for each of `sequences`, on its way from the device; -1 where the logits were not finite."""

    def __init__(self, sequences: list[Sequence], tokens: torch.Tensor) -> None:
        self._places, self._tokens = {sequence: place for place, sequence in enumerate(sequences)}, tokens
        # Copied now and awaited alone: a later copy would queue behind the whole next step.
        self._on_host = tokens.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def on_device(self, sequences: list[Sequence]) -> torch.Tensor:
        places = torch.tensor([self._places[sequence] for sequence in sequences], pin_memory=self._tokens.is_cuda)
        return self._tokens[places.to(self._tokens.device, non_blocking=True)].clamp_(min=0)

    def wait(self) -> list[tuple[Sequence, int]]:
        if self._copied:
            self._copied.synchronize()
        return list(zip(self._places, self._on_host.tolist(), strict=True))


class OverlappingEngine(Engine):
    backend: DeviceBackend

    def __init__(self, backend: DeviceBackend, limits: SchedulerConfig, source: ModelSource | None = None) -> None:
        super().__init__(backend, limits, None, source)

    def reset(self) -> None:
        super().reset()
        self._drawn: _Drawn | None = None

    def step(self) -> None:
        if self.scheduler.must_preempt:
            self._collect()
        if not (batch := self.scheduler.plan()):
            self._collect()
            return
        plan = build_batch(batch)
        logits = self.backend.forward(plan.step._replace(pending_tokens=self._carried(plan)))
        self._collect()
        running = self.scheduler.running
        plan = plan._replace(picks=[pick for pick in plan.picks if pick.sequence in running])
        if plan.scored or any(_needs_host(pick.sequence) for pick in plan.picks):
            self._record(plan, self._decide(ShardedLogits(self.backend, logits), plan))
            return
        if plan.picks:
            self._start_drawing(logits, plan.picks)
        for sequence in batch:
            if sequence in running:
                self.scheduler.advance(sequence)

    def _carried(self, plan: Plan) -> PendingTokens | None:
        starts = accumulate((seq.length for seq in plan.step.seqs), initial=0)
        places = {sequence: start for sequence, start in zip(plan.batch, starts, strict=False) if sequence.awaited}
        return (
            PendingTokens(list(places.values()), self._drawn.on_device(list(places)))
            if self._drawn and places
            else None
        )

    def _start_drawing(self, logits: DeviceLogits, picks: list[Pick]) -> None:
        versions = self.backend.device_group.all_gather(logits.start_best([draw_for(*pick) for pick in picks]))
        winners = versions[:, :, :1].argmax(0, keepdim=True)  # The first of equals, whose rank has the lowest ids.
        _, logit, token = versions.take_along_dim(winners, 0)[0].unbind(1)
        sequences = [pick.sequence for pick in picks]
        self._drawn = _Drawn(sequences, token.long().masked_fill_(~(logit < math.inf), -1))
        for sequence in sequences:
            sequence.awaited, sequence.held = 1, len(sequence.tokens) + 1 == sequence.limit

    def _collect(self) -> None:
        drawn, self._drawn = self._drawn, None
        for sequence, token in drawn.wait() if drawn else ():
            sequence.awaited = 0
            if sequence in self.scheduler.running:
                self._append(sequence, token, None)


def _needs_host(sequence: Sequence) -> bool:
    return bool(sequence.truncated or sequence.penalized or sequence.request.grammar or sequence.sampling.logprobs)
