"""A run of layers as the trainer runs it."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.utils.checkpoint import checkpoint

from mtnlg.layout import Stage
from mtnlg.model import Block, Model
from mtnlg.parallel import Parts
from mtnlg.sharding import sharding_table
from mtnlg_train.layers.attention import FusedBatch
from mtnlg_train.layers.fused import FusedKernels
from mtnlg_train.layers.head import HeadLoss
from mtnlg_train.layers.tokens import TokenSplit
from mtnlg_train.recipe import Recipe
from mtnlg_train.sequences import Sequences


class Chunk(torch.nn.Module):
    """`model` holds the parameters, under the sharding table's names. Dropout follows `train()` and `eval()`."""

    def __init__(self, parts: Parts, stage: Stage, recipe: Recipe) -> None:
        super().__init__()
        self._kernels, self._recipe = FusedKernels(remakes=recipe.recompute == "selective"), recipe
        self._divides_tokens = recipe.sequence_parallel and parts.group.size > 1
        self.model = Model(replace(parts, kernels=self._kernels), stage)

    def hidden_shape(self, sequences: int, length: int) -> tuple[int, int]:
        """Of what passes between chunks, on this tensor rank."""
        return self._split(sequences * length).rows, self.model.parts.config.hidden

    def partial_gradients(self) -> list[str]:
        """The copied parameters whose gradients the caller must sum over the tensor ranks, once a step."""
        if not self._divides_tokens:
            return []
        table, names = sharding_table(self.model.parts.config), dict(self.model.named_parameters())
        return [name for name in names if table[name].axis is None and not name.startswith("embedding.")]

    def forward(
        self, hidden: torch.Tensor | None, sequences: Sequences, loss_gradient: float | None = None
    ) -> torch.Tensor:
        """Hidden states; from the last chunk, the fp32 sum of the scored tokens' losses. The first takes None.

        `loss_gradient` promises what backward will give that sum.
        """
        model, device, split = self.model, self.model.parts.device, self._split(sequences.inputs.numel())
        batch = FusedBatch(sequences, self._recipe, device, self.training)

        def run(block: Block, inputs: torch.Tensor) -> torch.Tensor:
            self._kernels.split = split
            outputs: torch.Tensor = block(inputs, batch)
            return outputs

        if hidden is None:
            hidden = split.scatter(model.embedding(sequences.inputs.flatten().to(device, non_blocking=True), batch))
        for block in model.blocks.values():
            assert isinstance(block, Block)
            if self._recipe.recompute == "full" and torch.is_grad_enabled():
                hidden = checkpoint(run, block, hidden, use_reentrant=False, preserve_rng_state=False)
            else:
                hidden = run(block, hidden)
        if not model.stage.last:
            return hidden
        head = HeadLoss(sequences.targets.flatten(), model.parts.config.vocab, model.head.ids, split, loss_gradient)
        loss: torch.Tensor = model.head.output(model.head.norm(hidden), head)
        return loss

    def _split(self, tokens: int) -> TokenSplit:
        return TokenSplit(self.model.parts.group, tokens, self._divides_tokens)
