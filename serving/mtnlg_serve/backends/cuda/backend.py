"""A decoder on a GPU, with its paged cache. A step only queues work."""

from __future__ import annotations

import torch

from mtnlg.config import ModelConfig
from mtnlg.parallel.layout import heads_of, split_range
from mtnlg_serve.backends.base import KV_BLOCK_SIZE, BackendOptions, ForwardBatch, MassQuery, SampleQuery, ScheduledSeq
from mtnlg_serve.backends.cuda.input_buffers import Plan, PlannedBatch, Shape
from mtnlg_serve.backends.cuda.logits import CudaLogits
from mtnlg_serve.backends.cuda.rank import CudaRank


class CudaBackend(CudaRank):
    def _allocate(self, config: ModelConfig, options: BackendOptions) -> tuple[Plan, int]:
        heads = heads_of(config, self.group.size, self.group.rank)
        shape = (len(self._stage.layers), 2, options.num_blocks, len(heads.kv), KV_BLOCK_SIZE, config.head_size)
        self._cache = torch.empty(shape, dtype=self._dtype, device=self.device)
        self._plan = Plan(config, heads, options.step_tokens, self.device)
        self.ids = split_range(config.vocab, self.group.size, self.group.rank)
        return self._plan, len(self.ids)

    def _warm_up(self, tokens: int) -> None:
        self._run(self._plan.write(ForwardBatch([0] * tokens, [ScheduledSeq(0, 1, [0])] * tokens, range(tokens))))
        if self._stage.last:
            logits = CudaLogits(self._outputs, self.ids)
            logits.best([SampleQuery(0, 1.0, 0, 0.0)])
            logits.mass([MassQuery(0, 1.0, 0.0)])
        self._plan.write(ForwardBatch([], [], []))

    def _batch(self, shape: Shape) -> PlannedBatch:
        return PlannedBatch(self._plan, shape, self._cache, self._stage.layers.start)

    def forward(self, step: ForwardBatch, hidden: torch.Tensor | None = None) -> CudaLogits:
        self._queue(lambda: self._plan.write(step), hidden)
        return CudaLogits(self._outputs[: len(step.logits_indices)], self.ids)

    def hidden_states(self, step: ForwardBatch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        self._queue(lambda: self._plan.write(step), hidden)
        return self._outputs[: len(step.tokens)]

    def copy_block(self, source: int, target: int) -> None:
        self._processor.use()
        self._cache[:, :, target] = self._cache[:, :, source].clone()
