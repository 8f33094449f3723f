"""The parallel products and the lookup, with their gradients written out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from mtnlg_train.layers.matmul import accumulate, main_gradient, matmul
from mtnlg_train.layers.sequence_parallel import SequenceParallel


class RecomputeSpec(NamedTuple):
    """How to get a product's input in the backward pass, from tensors that are kept anyway."""

    make: Callable[..., torch.Tensor]
    sources: tuple[torch.Tensor | None, ...]

    @classmethod
    def kept(cls, inputs: torch.Tensor) -> RecomputeSpec:
        return cls(lambda same: same, (inputs,))


def _weight_gradient(weight: torch.Tensor, gradient: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor | None:
    if (total := main_gradient(weight)) is None:
        return matmul(gradient.T, inputs)
    accumulate(total, gradient.T, inputs)
    return None


def _remember(ctx: Any, weight: torch.Tensor, split: SequenceParallel, origin: RecomputeSpec) -> None:
    # The parameter itself, as recomputation would hand back a copy with no `main_grad`.
    ctx.weight, ctx.split, ctx.make = weight, split, origin.make
    ctx.save_for_backward(*origin.sources)


class ColumnParallelMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        split: SequenceParallel,
        origin: RecomputeSpec,
    ) -> torch.Tensor:
        _remember(ctx, weight, split, origin)
        return matmul(split.gather(inputs), weight.T, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = ctx.split.gather(ctx.make(*ctx.saved_tensors))
        finish_sum = ctx.split.start_sum(matmul(gradient, ctx.weight))  # It runs beside the next two lines.
        of_weight = _weight_gradient(ctx.weight, gradient, inputs)
        of_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        return finish_sum(), of_weight, of_bias, None, None


class RowParallelMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        split: SequenceParallel,
        origin: RecomputeSpec,
    ) -> torch.Tensor:
        _remember(ctx, weight, split, origin)
        if split.group.size == 1:
            return matmul(inputs, weight.T, bias)
        total = split.start_sum(matmul(inputs, weight.T))()
        return total if bias is None else total.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        whole = ctx.split.gather(gradient)
        of_weight = _weight_gradient(ctx.weight, whole, ctx.make(*ctx.saved_tensors))
        of_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        return matmul(whole, ctx.weight), of_weight, of_bias, None, None


class AccumulatingLookup(torch.autograd.Function):
    """Adds to just the rows that were used, where autograd would make a gradient of the whole table."""

    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.ids, ctx.weight = ids, weight
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        total = main_gradient(ctx.weight)
        assert total is not None
        if total.is_cpu:  # On each device, the one of the two that adds in a fixed order.
            total.index_add_(0, ctx.ids, gradient.float())
        else:
            total.index_put_((ctx.ids,), gradient.float(), accumulate=True)
        return None, None
