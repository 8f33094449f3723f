"""Cross-entropy over a vocabulary that is split across ranks, without gathering the logits."""

from __future__ import annotations

from typing import Any

import torch

from mtnlg.group import TensorGroup


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor, ids: range, group: TensorGroup) -> torch.Tensor:
        top = logits.amax(dim=1).float()
        group.all_reduce(top, "max")
        centred = logits - top[:, None]
        mine = (targets >= ids.start) & (targets < ids.stop)
        column = (targets - ids.start).masked_fill(~mine, 0)[:, None]
        picked = centred.gather(1, column)[:, 0].masked_fill(~mine, 0)
        weights = centred.exp_()
        sums = torch.stack([weights.sum(dim=1), picked])
        group.all_reduce(sums)
        scored = targets >= 0
        slope = weights.div_(sums[0][:, None]).scatter_add_(1, column, -mine[:, None].float())
        ctx.save_for_backward(slope, scored)
        ctx.dtype = logits.dtype
        return (sums[0].log() - sums[1]).masked_fill(~scored, 0)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        slope, scored = ctx.saved_tensors
        return slope.mul_((gradient * scored)[:, None]).to(ctx.dtype), None, None, None


def token_losses(logits: torch.Tensor, targets: torch.Tensor, ids: range, group: TensorGroup) -> torch.Tensor:
    """Each token's loss in fp32, from this rank's logits [tokens, len(ids)]. A negative target is not scored."""
    losses: torch.Tensor = _CrossEntropy.apply(logits, targets, ids, group)
    return losses
