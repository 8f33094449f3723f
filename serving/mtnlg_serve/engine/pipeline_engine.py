"""Pipeline parallelism: one stage's engine, with as many batches in flight as there are stages.

Every stage runs the same scheduler on the same commands. Only the last one samples. It sends its output to the
others, and all of them, itself included, apply it at the same point, so that their schedulers stay in step.
"""

from __future__ import annotations

from collections import deque
from functools import partial

from mtnlg_serve.backends.base import Backend
from mtnlg_serve.backends.pipeline_p2p import Pipe
from mtnlg_serve.engine.agreement import agree_on_commands, through_stages
from mtnlg_serve.engine.batch_builder import StepBatch, build_batch
from mtnlg_serve.engine.engine import Engine, SamplerOutput
from mtnlg_serve.engine.scheduler import SchedulerConfig


class PipelineEngine(Engine):
    def __init__(self, backend: Backend, config: SchedulerConfig, pipe: Pipe) -> None:
        self._pipe, self._is_first, self._is_last = pipe, pipe.stage == 0, pipe.stage == pipe.stages - 1
        # A batch here has only the sequences that wait for its output, which only the last stage has.
        self._in_flight: deque[tuple[StepBatch, SamplerOutput | None]] = deque()
        super().__init__(backend, config)

    @property
    def _can_step(self) -> bool:
        return bool(self._in_flight) or not self.scheduler.idle

    def agree_on_commands(self, commands: int) -> int:
        return through_stages(partial(super().agree_on_commands, commands), self._pipe)

    def _agree_now(self, count: int) -> int:
        return agree_on_commands(count, self.backend.group, self._pipe)

    def _step(self) -> None:
        """Start a batch if one can start, or else wait for the oldest."""
        scheduler, stages = self.scheduler, self._pipe.stages
        can_start = len(self._in_flight) < stages and not (self._in_flight and scheduler.must_preempt)
        if can_start and (sequences := scheduler.schedule(batches=stages)):
            self._start(build_batch(sequences))
        else:
            self._finish(*self._in_flight.popleft())

    def _start(self, batch: StepBatch) -> None:
        hidden = None if self._is_first else self._pipe.receive_hidden(len(batch.forward_batch.tokens))
        output = None
        if self._is_last:
            output = self._run_sampler(self.backend.forward(batch.forward_batch, hidden), batch)
            self._pipe.send_back(output)
        else:
            self._pipe.send_hidden(self.backend.hidden_states(batch.forward_batch, hidden))
        for _, sequence, _ in (*batch.sample_rows, *batch.prompt_rows):
            sequence.awaits_output = True
        for sequence in batch.sequences:
            if not sequence.awaits_output:  # So the chunks of one prefill follow each other through the stages.
                self.scheduler.advance(sequence)
        waiting = [sequence for sequence in batch.sequences if sequence.awaits_output]
        self._in_flight.append((batch._replace(sequences=waiting), output))

    def _finish(self, batch: StepBatch, output: SamplerOutput | None) -> None:
        for sequence in batch.sequences:
            sequence.awaits_output = False
        self._update(batch, output or SamplerOutput(*self._pipe.receive_back()))
