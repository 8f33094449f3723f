"""One pipeline stage of the model."""

from __future__ import annotations

import torch
from torch import nn

from mtnlg.attention import CausalBatch
from mtnlg.layout import Stage
from mtnlg.model import Block, Embedding, Head
from mtnlg.parallel import Parts


class StageModule(nn.Module):
    """From token ids or hidden states, to hidden states or logits. Parameters have the sharding table's names."""

    def __init__(self, parts: Parts, stage: Stage, sequences: int, length: int) -> None:
        super().__init__()
        self.parts = parts
        self.batch = CausalBatch(sequences, length, parts.device)
        self.embedding = Embedding(parts) if stage.first else None
        self.blocks = nn.ModuleDict({str(layer): Block(parts, layer) for layer in stage.blocks})
        self.head = Head(parts) if stage.last else None
        if self.embedding and self.head and parts.config.tied_head:
            self.head.output.weight = self.embedding.tokens.weight

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(inputs, self.batch) if self.embedding else inputs
        for block in self.blocks.values():
            hidden = block(hidden, self.batch)
        return self.head(hidden) if self.head else hidden
