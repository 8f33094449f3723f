"""One pipeline stage's layers (a virtual stage, when interleaved), with the trainer's fused operations."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.utils.checkpoint import checkpoint

from mtnlg.model.linear import ModelContext
from mtnlg.model.support import TRAINER, require_support
from mtnlg.model.trace import op_of, record, refuse
from mtnlg.model.transformer import EncoderHead, Model, TransformerLayer
from mtnlg.parallel.layout import Stage
from mtnlg.parallel.sharding import HEAD_OUTPUT, sharding_table
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.layers.attention import FusedBatch
from mtnlg_train.layers.encoder import EncoderBatch
from mtnlg_train.layers.fused_cross_entropy import FusedCrossEntropy
from mtnlg_train.layers.microbatch import DecoderMicroBatch, MicroBatch
from mtnlg_train.layers.ops import FusedOps
from mtnlg_train.layers.sequence_parallel import SequenceParallel


class ModelChunk(torch.nn.Module):
    """`model` holds the parameters, under the sharding table's names. Dropout follows `train()` and `eval()`."""

    def __init__(self, model_ctx: ModelContext, stage: Stage, recipe: Recipe) -> None:
        super().__init__()
        self._ops, self._recipe = FusedOps(recompute=recipe.recompute == "selective"), recipe
        self._sequence_parallel = recipe.sequence_parallel and model_ctx.group.size > 1
        require_support(model_ctx.config, TRAINER)
        self.model = Model(replace(model_ctx, ops=self._ops), stage)
        if stage.last and HEAD_OUTPUT in sharding_table(model_ctx.config):
            _require_fusable_head(self.model)
        self.logits: dict[int, torch.Tensor] = {}  # After `eval()`, an encoder's for each sample, by the sample's key.

    def hidden_shape(self, tokens: int) -> tuple[int, int]:
        """The shape of the hidden states that pass between chunks, on this tensor rank."""
        return self._split(tokens).rows, self.model.model_ctx.config.hidden

    def partial_gradients(self) -> list[str]:
        """The replicated parameters whose gradients the caller must all-reduce over the tensor ranks, once a step."""
        table = sharding_table(self.model.model_ctx.config)
        partial = ("always", "sequence_parallel") if self._sequence_parallel else ("always",)
        return [name for name, _ in self.model.named_parameters() if table[name].grad_all_reduce in partial]

    def forward(self, hidden: torch.Tensor | None, samples: MicroBatch, loss_grad: float | None = None) -> torch.Tensor:
        """Hidden states; from the last chunk, an fp32 sum of losses for each of `samples.counts`. The first takes None.

        `loss_grad` must be the gradient that backward will pass for the first sum, the one over tokens.
        """
        model, device, split = self.model, self.model.model_ctx.device, self._split(samples.tokens)
        batch: FusedBatch | EncoderBatch
        if isinstance(samples, DecoderMicroBatch):
            batch, ids = FusedBatch(samples, self._recipe, device, self.training), samples.inputs.flatten()
        else:
            batch = EncoderBatch(samples, model.model_ctx.config.segments, self._recipe, device, self.training)
            ids = batch.ids

        def run(layer: TransformerLayer, inputs: torch.Tensor) -> torch.Tensor:
            self._ops.split = split
            outputs: torch.Tensor = layer(inputs, batch)
            return outputs

        if hidden is None:
            hidden = split.scatter(model.embedding(ids.to(device, non_blocking=True), batch))
        for layer in model.blocks.values():
            assert isinstance(layer, TransformerLayer)
            if self._recipe.recompute == "full" and torch.is_grad_enabled():
                hidden = checkpoint(run, layer, hidden, use_reentrant=False, preserve_rng_state=False)
            else:
                hidden = run(layer, hidden)
        if not model.stage.last:
            return hidden
        if not isinstance(samples, DecoderMicroBatch):
            assert isinstance(batch, EncoderBatch)
            return self._encoder_losses(split.all_gather(hidden), batch, loss_grad)
        self._ops.split = split
        self._ops.loss = FusedCrossEntropy(
            samples.targets.flatten(), model.model_ctx.config.vocab, model.head.ids, split, loss_grad
        )
        loss: torch.Tensor = model.head(hidden)
        return loss

    def _encoder_losses(self, hidden: torch.Tensor, batch: EncoderBatch, loss_grad: float | None) -> torch.Tensor:
        head, model_ctx = self.model.head, self.model.model_ctx
        assert isinstance(head, EncoderHead)
        states = head(hidden)
        task_loss, logits = batch.target_loss(head, states)
        if not self.training:
            self.logits.update(zip(batch.keys, (each.detach() for each in logits), strict=False))
        mlm_loss = torch.zeros_like(task_loss)
        if "mask" in model_ctx.config.tasks:
            undivided = SequenceParallel(model_ctx.group, len(batch.originals), divided=False)
            self._ops.loss = FusedCrossEntropy(batch.originals, model_ctx.config.vocab, head.ids, undivided, loss_grad)
            mlm_loss = head.mask_logits(states[batch.masked_rows])
        return torch.stack([mlm_loss, task_loss])

    def _split(self, tokens: int) -> SequenceParallel:
        return SequenceParallel(self.model.model_ctx.group, tokens, self._sequence_parallel)


def _require_fusable_head(model: Model) -> None:
    """The loss is computed inside the head's last matmul, so a step after that one would act on the loss."""
    head = model.head
    nodes = record(model, head.mask_logits if isinstance(head, EncoderHead) else head, "hidden")
    for user in (user for node in nodes if op_of(node) == "lm_head" for user in node.users):
        if op_of(user) != "output":
            raise refuse(user, TRAINER, "Its fused cross-entropy needs the logits straight from their matmul.")
