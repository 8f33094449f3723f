"""The head's product and the cross-entropy as one layer. It never holds all the logits, nor gathers them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from mtnlg.parallel.groups import TensorGroup
from mtnlg_train.config.buffer_sizes import head_rows
from mtnlg_train.layers.matmul import accumulate, arithmetic_type, main_gradient, matmul
from mtnlg_train.layers.native import kernels_for
from mtnlg_train.layers.sequence_parallel import SequenceParallel


@dataclass(frozen=True)
class FusedCrossEntropy:
    """Called as the head's product, it gives the sum of the scored tokens' losses in fp32.

    The gradients are found in the same pass. `gradient` is what backward will give the sum; where it is known, the
    weight's gradient goes straight to its total.
    """

    targets: torch.Tensor  # [tokens], on the host. A negative one is not scored.
    vocab: int
    ids: range  # This rank's share of the vocabulary.
    split: SequenceParallel
    gradient: float | None

    def __call__(self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        loss: torch.Tensor = _Fused.apply(hidden, weight, bias, self, torch.is_grad_enabled())
        return loss


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        job: FusedCrossEntropy,
        learns: bool,
    ) -> torch.Tensor:
        dtype, device, group = arithmetic_type(hidden.dtype, hidden.device), hidden.device, job.split.group
        whole, matrix = job.split.gather(hidden).to(dtype), weight.to(dtype)
        loss, of_hidden = torch.zeros((), device=device), torch.zeros_like(whole)
        total = main_gradient(weight) if job.gradient is not None else None
        ctx.promised, ctx.dtype, ctx.own_total = job.gradient, hidden.dtype, None
        if learns and total is None:
            total = ctx.own_total = torch.zeros(weight.shape, device=device)
        ctx.of_bias = torch.zeros(bias.shape, device=device) if learns and bias is not None else None
        scored = (job.targets >= 0).nonzero()[:, 0]
        places = torch.stack([scored, job.targets[scored] - job.ids.start]).to(device, non_blocking=True)
        parts = math.ceil(len(scored) / head_rows(math.ceil(job.vocab / group.size)))
        for rows, targets in places.tensor_split(parts, dim=1) if parts else ():
            inputs = whole[rows]
            losses, grads = _cross_entropy(matmul(inputs, matrix.T, bias), targets, group, job.gradient or 1.0, learns)
            loss += losses.sum()
            if grads is not None and total is not None:
                of_hidden[rows] = matmul(grads, matrix)
                accumulate(total, grads.T, inputs)
                if bias is not None:
                    ctx.of_bias += grads.sum(0, dtype=torch.float32)
            del grads  # Before the next logits are made.
        if learns:
            ctx.finish_sum = job.split.start_sum(of_hidden)
        return loss

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_hidden, of_weight, factor = ctx.finish_sum(), ctx.own_total, gradient / (ctx.promised or 1.0)
        of_bias = None if ctx.of_bias is None else (ctx.of_bias * factor).to(ctx.dtype)
        ctx.finish_sum = ctx.own_total = None
        if of_weight is not None:
            return of_hidden.mul_(factor).to(ctx.dtype), of_weight.mul_(factor).to(ctx.dtype), of_bias, None, None
        torch._assert_async((factor - 1).abs() < 1e-3, "The loss got another gradient than was promised.")
        return of_hidden.to(ctx.dtype), None, of_bias, None, None


def _cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor, group: TensorGroup, scale: float, learns: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each row's loss, and `scale` times the logits' gradient. `targets` count from this rank's first id."""
    mine = (targets >= 0) & (targets < logits.shape[1])
    rows, columns = torch.arange(len(logits), device=logits.device), targets.masked_fill(~mine, 0)
    tops = logits.amax(dim=1).float()
    group.all_reduce(tops, "max")
    picked = logits[rows, columns] - tops
    if kernels := kernels_for(logits):
        weights, sums = logits, kernels.exponentiate(logits, tops)
    else:
        weights = logits.float().sub_(tops[:, None]).exp_()
        sums = weights.sum(dim=1)
    totals = torch.stack([sums, picked.masked_fill(~mine, 0)])
    group.all_reduce(totals)
    losses = totals[0].log() - totals[1]
    if not learns:
        return losses, None
    at_target = (picked.exp() / totals[0] - mine.float()) * scale  # In fp32, as it may be a small difference.
    weights.mul_((scale / totals[0])[:, None].to(weights.dtype))
    weights[rows, columns] = at_target.to(weights.dtype)  # scatter_ would copy all of a bf16 tensor, and back.
    return losses, weights.to(logits.dtype)
