"""An encoder on the C kernels."""

from __future__ import annotations

import torch

from mtnlg_serve.backends.base import EncoderForwardBatch
from mtnlg_serve.backends.cpu.rank import CpuRank


class CpuEncoder(CpuRank):
    def read(self, batch: EncoderForwardBatch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        tokens, segments, lengths, rows, _ = batch
        if len(segments) != len(tokens):
            raise ValueError(f"The step cannot run: it has {len(tokens)} tokens but {len(segments)} segments.")
        plan = [len(tokens), len(rows), *tokens, *rows, *segments, *lengths]
        self._run_plan(self._kernels.library.read_encoder_plan, plan, hidden)
        return self._lowered.output[: len(rows if self._stage.last else tokens)]
