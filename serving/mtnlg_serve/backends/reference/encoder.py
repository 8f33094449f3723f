"""Runs an encoder's `mtnlg.model.transformer.Model`, or a network that stands in for it, on a reading."""

from __future__ import annotations

import torch

from mtnlg.model.attention import BidirectionalBatch
from mtnlg_serve.backends.base import EncoderForwardBatch
from mtnlg_serve.backends.reference.rank import TorchRank


class TorchEncoder(TorchRank):
    @torch.no_grad()
    def read(self, reading: EncoderForwardBatch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        tokens, segments, rows = (
            torch.tensor(numbers, dtype=torch.long, device=self.device)
            for numbers in (reading.tokens, reading.segments, reading.output_indices)
        )
        inputs = tokens if hidden is None else hidden.to(self.device, self._dtype)
        states = self._network(inputs, BidirectionalBatch(reading.lengths, segments), rows)
        return states.float() if self._stage.last else states
