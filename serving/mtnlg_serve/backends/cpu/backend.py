"""A decoder on the C kernels."""

from __future__ import annotations

import torch

from mtnlg.loader import ModelSource
from mtnlg.parallel.layout import split_range
from mtnlg_serve.backends.base import BackendOptions, ForwardBatch, Logits, RankInfo
from mtnlg_serve.backends.cpu.logits import CpuLogits
from mtnlg_serve.backends.cpu.rank import CpuRank


class CpuBackend(CpuRank):
    def __init__(self, source: ModelSource, options: BackendOptions, link: RankInfo) -> None:
        super().__init__(source, options, link)
        self.ids = split_range(source.config.vocab, link.size, link.rank)
        self._logits = CpuLogits(self._kernels, self._lowered.output_rows, self._lowered.output, self.ids.start)

    def forward(self, step: ForwardBatch, hidden: torch.Tensor | None = None) -> Logits:
        self._run(step, hidden)
        self._logits.count = len(step.logits_indices)
        return self._logits

    def hidden_states(self, step: ForwardBatch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        self._run(step, hidden)
        return self._lowered.output[: len(step.tokens)]

    def copy_block(self, source: int, target: int) -> None:
        assert self._cache
        self._cache.copy_block(source, target)

    def _run(self, step: ForwardBatch, hidden: torch.Tensor | None) -> None:
        numbers = [len(step.tokens), len(step.logits_indices), *step.tokens, *step.logits_indices]
        for start, length, blocks in step.seqs:
            numbers += (start, length, len(blocks), *blocks)
        self._run_plan(self._kernels.library.read_plan, numbers, hidden)
