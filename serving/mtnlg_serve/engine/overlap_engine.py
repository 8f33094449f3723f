"""Asynchronous scheduling: a step is scheduled and queued while the device still runs the one before.

The tokens sampled in that earlier step reach the later one without leaving the device. So a sequence may run one step
past its stop token; that step's result is dropped.
"""

from __future__ import annotations

import math
from itertools import accumulate

import torch

from mtnlg_serve.backends.base import DeviceBackend, DeviceLogits, PendingTokens
from mtnlg_serve.engine.batch_builder import StepBatch, build_batch
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.sampling.sampler import SampleRow, sample_query
from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits
from mtnlg_serve.engine.scheduler import SchedulerConfig
from mtnlg_serve.engine.sequence import Sequence


class _AsyncTokens:
    """A token for each of `sequences`, on its way from the device; -1 where the logits were not finite."""

    def __init__(self, sequences: list[Sequence], tokens: torch.Tensor) -> None:
        self._indices, self._tokens = {sequence: index for index, sequence in enumerate(sequences)}, tokens
        # Copied now, with an event of its own: a later copy would queue behind the whole next step.
        self._on_host = tokens.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def on_device(self, sequences: list[Sequence]) -> torch.Tensor:
        indices = torch.tensor([self._indices[sequence] for sequence in sequences], pin_memory=self._tokens.is_cuda)
        return self._tokens[indices.to(self._tokens.device, non_blocking=True)].clamp_(min=0)

    def wait(self) -> list[tuple[Sequence, int]]:
        if self._copied:
            self._copied.synchronize()
        return list(zip(self._indices, self._on_host.tolist(), strict=True))


class OverlappingEngine(Engine):
    backend: DeviceBackend

    def __init__(self, backend: DeviceBackend, config: SchedulerConfig) -> None:
        super().__init__(backend, config)

    def reset(self) -> None:
        super().reset()
        self._sampled: _AsyncTokens | None = None

    def _step(self) -> None:
        if self.scheduler.must_preempt:
            self._collect()
        if not (sequences := self.scheduler.schedule()):
            self._collect()
            return
        batch = build_batch(sequences)
        logits = self.backend.forward(batch.forward_batch._replace(pending_tokens=self._pending_tokens(batch)))
        self._collect()
        running = self.scheduler.running
        batch = batch._replace(sample_rows=[each for each in batch.sample_rows if each.sequence in running])
        if batch.prompt_rows or any(_needs_host(each.sequence) for each in batch.sample_rows):
            self._update(batch, self._run_sampler(ShardedLogits(self.backend, logits), batch))
            return
        if batch.sample_rows:
            self._start_sampling(logits, batch.sample_rows)
        for sequence in sequences:
            if sequence in running:
                self.scheduler.advance(sequence)

    def _pending_tokens(self, batch: StepBatch) -> PendingTokens | None:
        starts = accumulate((seq.length for seq in batch.forward_batch.seqs), initial=0)
        pairs = zip(batch.sequences, starts, strict=False)
        indices = {sequence: start for sequence, start in pairs if sequence.num_output_placeholders}
        if self._sampled and indices:
            return PendingTokens(list(indices.values()), self._sampled.on_device(list(indices)))
        return None

    def _start_sampling(self, logits: DeviceLogits, sample_rows: list[SampleRow]) -> None:
        by_rank = self.backend.device_group.all_gather(logits.start_best([sample_query(*each) for each in sample_rows]))
        winners = by_rank[:, :, :1].argmax(0, keepdim=True)  # The first of equals, whose rank has the lowest ids.
        _, logit, token = by_rank.take_along_dim(winners, 0)[0].unbind(1)
        sequences = [each.sequence for each in sample_rows]
        self._sampled = _AsyncTokens(sequences, token.long().masked_fill_(~(logit < math.inf), -1))
        for sequence in sequences:
            sequence.num_output_placeholders = 1
            sequence.awaits_output = len(sequence.tokens) + 1 in (sequence.max_length, sequence.restart_length)

    def _collect(self) -> None:
        sampled, self._sampled = self._sampled, None
        for sequence, token in sampled.wait() if sampled else ():
            sequence.num_output_placeholders, sequence.awaits_output = 0, False
            if sequence in self.scheduler.running:
                self._append(sequence, token, None)


def _needs_host(sequence: Sequence) -> bool:
    return bool(sequence.truncated or sequence.penalized or sequence.request.grammar or sequence.sampling.logprobs)
