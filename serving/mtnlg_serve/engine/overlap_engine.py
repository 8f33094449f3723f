"""Asynchronous scheduling: a step is scheduled and queued while the device still runs the one before.

The tokens sampled in that earlier step reach the later one without leaving the device. So a sequence may run one step
past its stop token; that step's result is dropped. The host reads them while the later forward pass runs, in time for
the penalties and grammar masks of its sampling.
"""

from __future__ import annotations

from mtnlg_serve.backends.base import DeviceBackend, PendingTokens
from mtnlg_serve.engine.batch_builder import build_batch
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.sampling.device_sampler import PendingSamples
from mtnlg_serve.engine.scheduler import SchedulerConfig


class OverlappingEngine(Engine):
    backend: DeviceBackend

    def __init__(self, backend: DeviceBackend, config: SchedulerConfig) -> None:
        super().__init__(backend, config)
        self._samples_on_device = True

    def reset(self) -> None:
        super().reset()
        self._sampled: PendingSamples | None = None

    def _step(self) -> None:
        if self.scheduler.must_preempt:
            self._collect()
        if not (sequences := self.scheduler.schedule()):
            self._collect()
            return
        batch, pending = build_batch(sequences), None
        if self._sampled and (places := batch.placeholders):
            pending = PendingTokens(list(places.values()), self._sampled.tokens_of(list(places)))
        logits = self.backend.forward(batch.forward_batch._replace(pending_tokens=pending))
        before = len(running := self.scheduler.running)
        self._collect()
        if len(running) < before:
            sequences = [sequence for sequence in sequences if sequence in running]
            batch = batch._replace(sample_rows=[each for each in batch.sample_rows if each.sequence in running])
        if batch.prompt_rows:  # How far a prompt is scored decides its next chunk.
            self._update(batch, self._run_sampler(logits, batch))
            return
        if batch.sample_rows:
            self._sampled = self._start_sampling(logits, batch)
        for _, sequence, _ in batch.sample_rows:
            sequence.num_output_placeholders, length = 1, len(sequence.tokens) + 1
            if length in (sequence.max_length, sequence.restart_length):
                sequence.awaits_output = True
        for sequence in sequences:
            self.scheduler.advance(sequence)

    def _collect(self) -> None:
        sampled, self._sampled = self._sampled, None
        if not sampled:
            return
        running, (_, tokens, logprobs, _) = self.scheduler.running, self._wait_for(sampled)
        for (_, sequence, _), token, logprob in zip(sampled.sample_rows, tokens, logprobs, strict=True):
            sequence.num_output_placeholders, sequence.awaits_output = 0, False
            if sequence in running:
                self._append(sequence, token, logprob)
