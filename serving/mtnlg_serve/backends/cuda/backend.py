"""A decoder on a GPU, with its paged cache. A step only queues work."""

from __future__ import annotations

import torch

from mtnlg.config import ModelConfig
from mtnlg.parallel.layout import heads_of, share
from mtnlg_serve.backends.base import PAGE_SIZE, BackendOptions, Cut, Draw, Span, Step
from mtnlg_serve.backends.cuda.input_buffers import Plan, PlannedBatch, Shape
from mtnlg_serve.backends.cuda.logits import CudaLogits
from mtnlg_serve.backends.cuda.rank import CudaRank


class CudaBackend(CudaRank):
    def _allocate(self, config: ModelConfig, options: BackendOptions) -> tuple[Plan, int]:
        heads = heads_of(config, self.group.size, self.group.rank)
        shape = (len(self._stage.blocks), 2, options.pages, len(heads.kv), PAGE_SIZE, config.head_size)
        self._cache = torch.empty(shape, dtype=self._dtype, device=self.device)
        self._plan = Plan(config, heads, options.step_tokens, self.device)
        self.ids = share(config.vocab, self.group.size, self.group.rank)
        return self._plan, len(self.ids)

    def _warm_up(self, tokens: int) -> None:
        self._run(self._plan.write(Step([0] * tokens, [Span(0, 1, [0])] * tokens, range(tokens))))
        if self._stage.last:
            logits = CudaLogits(self._outputs, self.ids)
            logits.best([Draw(0, 1.0, 0, 0.0)])
            logits.mass([Cut(0, 1.0, 0.0)])
        self._plan.write(Step([], [], []))

    def _batch(self, shape: Shape) -> PlannedBatch:
        return PlannedBatch(self._plan, shape, self._cache, self._stage.blocks.start)

    def forward(self, step: Step, hidden: torch.Tensor | None = None) -> CudaLogits:
        self._queue(lambda: self._plan.write(step), hidden)
        return CudaLogits(self._outputs[: len(step.rows)], self.ids)

    def hidden_states(self, step: Step, hidden: torch.Tensor | None = None) -> torch.Tensor:
        self._queue(lambda: self._plan.write(step), hidden)
        return self._outputs[: len(step.tokens)]

    def copy_page(self, source: int, target: int) -> None:
        self._processor.use()
        self._cache[:, :, target] = self._cache[:, :, source].clone()
