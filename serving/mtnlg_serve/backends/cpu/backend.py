"""A decoder on the C kernels."""

from __future__ import annotations

import torch

from mtnlg.loader import ModelSource
from mtnlg.parallel.layout import share
from mtnlg_serve.backends.base import BackendOptions, Logits, RankLink, Step
from mtnlg_serve.backends.cpu.logits import CpuLogits
from mtnlg_serve.backends.cpu.rank import CpuRank


class CpuBackend(CpuRank):
    def __init__(self, source: ModelSource, options: BackendOptions, link: RankLink) -> None:
        super().__init__(source, options, link)
        self.ids = share(source.config.vocab, link.size, link.rank)
        self._logits = CpuLogits(self._kernels, self._lowered.output_rows, self._lowered.output, self.ids.start)

    def forward(self, step: Step, hidden: torch.Tensor | None = None) -> Logits:
        self._run(step, hidden)
        self._logits.count = len(step.rows)
        return self._logits

    def hidden_states(self, step: Step, hidden: torch.Tensor | None = None) -> torch.Tensor:
        self._run(step, hidden)
        return self._lowered.output[: len(step.tokens)]

    def copy_page(self, source: int, target: int) -> None:
        assert self._cache
        self._cache.copy_page(source, target)

    def _run(self, step: Step, hidden: torch.Tensor | None) -> None:
        numbers = [len(step.tokens), len(step.rows), *step.tokens, *step.rows]
        for start, length, pages in step.spans:
            numbers += (start, length, len(pages), *pages)
        self._run_plan(self._kernels.library.read_plan, numbers, hidden)
