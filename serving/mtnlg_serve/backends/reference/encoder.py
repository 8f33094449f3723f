"""An encoder on the torch back end."""

from __future__ import annotations

import torch

from mtnlg.model.attention import BidirectionalBatch
from mtnlg_serve.backends.base import EncoderForwardBatch
from mtnlg_serve.backends.reference.rank import TorchRank


class TorchEncoder(TorchRank):
    @torch.no_grad()
    def read(self, batch: EncoderForwardBatch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        columns = batch.tokens, batch.segments, batch.output_indices
        tokens, segments, rows = (torch.tensor(column, dtype=torch.long, device=self.device) for column in columns)
        inputs = tokens if hidden is None else hidden.to(self.device, self._dtype)
        states = self._model(inputs, BidirectionalBatch(batch.lengths, segments), rows)
        return states.float() if self._stage.last else states
