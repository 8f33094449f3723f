"""A run of layers as the trainer runs it."""

from __future__ import annotations

import torch

from mtnlg.attention import CausalBatch
from mtnlg.layout import Stage
from mtnlg.loss import token_losses
from mtnlg.model import Model
from mtnlg.parallel import Parts
from mtnlg_train.recipe import Recipe
from mtnlg_train.sequences import Sequences


class Chunk(torch.nn.Module):
    """`model` holds the parameters, under the sharding table's names. Dropout follows `train()` and `eval()`."""

    def __init__(self, parts: Parts, stage: Stage, recipe: Recipe) -> None:
        super().__init__()
        self.model, self._recipe = Model(parts, stage), recipe

    def hidden_shape(self, sequences: int, length: int) -> tuple[int, int]:
        """Of what passes between chunks, on this tensor rank."""
        return sequences * length, self.model.parts.config.hidden

    def partial_gradients(self) -> list[str]:
        """The copied parameters whose gradients the caller must sum over the tensor ranks, once a step."""
        return []

    def forward(self, hidden: torch.Tensor | None, sequences: Sequences) -> torch.Tensor:
        """Hidden states; from the last chunk, the fp32 sum of the scored tokens' losses. The first takes None."""
        model, device = self.model, self.model.parts.device
        batch = CausalBatch(*sequences.inputs.shape, device)
        outputs: torch.Tensor = model(sequences.inputs.flatten().to(device) if hidden is None else hidden, batch)
        if not model.stage.last:
            return outputs
        return token_losses(outputs, sequences.targets.flatten().to(device), model.head.ids, model.parts.group).sum()
