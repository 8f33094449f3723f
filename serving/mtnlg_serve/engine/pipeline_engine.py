"""One pipeline stage's engine, with as many batches in flight as there are stages.

Every stage runs the same scheduler on the same commands. Only the last one samples. It tells the others the outcome,
and all of them, itself included, record that at the same point, so that they go on planning alike.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from mtnlg.loader import ModelSource
from mtnlg_serve.backends.base import Backend
from mtnlg_serve.backends.pipeline_p2p import Pipe
from mtnlg_serve.engine.batch_builder import Plan, build_batch
from mtnlg_serve.engine.engine import Engine, Outcome, agree
from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits
from mtnlg_serve.engine.scheduler import SchedulerConfig


class _Flight(NamedTuple):
    plan: Plan  # Its batch has only the sequences that wait for the outcome.
    outcome: Outcome | None  # On the last stage.


class PipelineEngine(Engine):
    def __init__(
        self, backend: Backend, limits: SchedulerConfig, pipe: Pipe, source: ModelSource | None = None
    ) -> None:
        self._pipe, self._is_first, self._is_last = pipe, pipe.stage == 0, pipe.stage == pipe.stages - 1
        self._flights: deque[_Flight] = deque()
        super().__init__(backend, limits, None, source)

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._flights

    def agree(self, commands: int) -> int:
        return agree(commands, self.backend.group, self._pipe)

    def step(self) -> None:
        """Start a batch if one can start, or else wait for the oldest."""
        scheduler, stages = self.scheduler, self._pipe.stages
        can_start = len(self._flights) < stages and not (self._flights and scheduler.must_preempt)
        if can_start and (batch := scheduler.plan(-(-len(scheduler.running) // stages))):
            self._start(build_batch(batch))
        else:
            self._finish(*self._flights.popleft())

    def _start(self, plan: Plan) -> None:
        hidden = None if self._is_first else self._pipe.receive_hidden(len(plan.step.tokens))
        outcome = None
        if self._is_last:
            outcome = self._decide(ShardedLogits(self.backend, self.backend.forward(plan.step, hidden)), plan)
            self._pipe.send_back(outcome)
        else:
            self._pipe.send_hidden(self.backend.hidden_states(plan.step, hidden))
        for _, sequence, _ in (*plan.picks, *plan.scored):
            sequence.held = True
        for sequence in plan.batch:
            if not sequence.held:  # So the chunks of one prompt follow each other through the stages.
                self.scheduler.advance(sequence)
        self._flights.append(_Flight(plan._replace(batch=[each for each in plan.batch if each.held]), outcome))

    def _finish(self, plan: Plan, outcome: Outcome | None) -> None:
        for sequence in plan.batch:
            sequence.held = False
        self._record(plan, outcome or Outcome(*self._pipe.receive_back()))
