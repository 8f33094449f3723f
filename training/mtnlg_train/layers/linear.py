"""Column-parallel and row-parallel matmuls and the embedding lookup, with explicit backward passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from mtnlg_train.layers.matmul import accumulate, main_grad_of, matmul
from mtnlg_train.layers.sequence_parallel import SequenceParallel


class RecomputeSpec(NamedTuple):
    """How to recompute a matmul's input in the backward pass, from tensors that are saved anyway."""

    function: Callable[..., torch.Tensor]
    sources: tuple[torch.Tensor | None, ...]

    @classmethod
    def kept(cls, inputs: torch.Tensor) -> RecomputeSpec:
        return cls(lambda same: same, (inputs,))


def _weight_grad(weight: torch.Tensor, grad_output: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor | None:
    if (main_grad := main_grad_of(weight)) is None:
        return matmul(grad_output.T, inputs)
    accumulate(main_grad, grad_output.T, inputs)
    return None


def _save_for_backward(ctx: Any, weight: torch.Tensor, split: SequenceParallel, recompute: RecomputeSpec) -> None:
    # The parameter itself, as recomputation would hand back a copy with no `main_grad`.
    ctx.weight, ctx.split, ctx.function = weight, split, recompute.function
    ctx.save_for_backward(*recompute.sources)


class ColumnParallelMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        split: SequenceParallel,
        recompute: RecomputeSpec,
    ) -> torch.Tensor:
        _save_for_backward(ctx, weight, split, recompute)
        return matmul(split.gather(inputs), weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        wait_for_gather = ctx.split.start_gather(ctx.function(*ctx.saved_tensors))  # Overlaps the next line.
        grad_inputs = matmul(grad_output, ctx.weight)
        inputs = wait_for_gather()
        wait_for_reduce = ctx.split.start_reduce(grad_inputs)  # Overlaps the next two lines.
        grad_weight = _weight_grad(ctx.weight, grad_output, inputs)
        grad_bias = grad_output.sum(0) if ctx.needs_input_grad[2] else None
        return wait_for_reduce(), grad_weight, grad_bias, None, None


class RowParallelMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        split: SequenceParallel,
        recompute: RecomputeSpec,
    ) -> torch.Tensor:
        _save_for_backward(ctx, weight, split, recompute)
        if split.group.size == 1:
            return matmul(inputs, weight.T, bias)
        total = split.start_reduce(matmul(inputs, weight.T))()
        return total if bias is None else total.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        wait_for_gather = ctx.split.start_gather(grad_output)  # Overlaps the next two lines.
        inputs = ctx.function(*ctx.saved_tensors)
        grad_bias = grad_output.sum(0) if ctx.needs_input_grad[2] else None
        grad_weight = _weight_grad(ctx.weight, whole := wait_for_gather(), inputs)
        del inputs
        return matmul(whole, ctx.weight), grad_weight, grad_bias, None, None


class AccumulatingLookup(torch.autograd.Function):
    """Adds to just the rows that were used, where autograd would make a gradient of the whole table."""

    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.ids, ctx.weight = ids, weight
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[None, None]:
        total = main_grad_of(ctx.weight)
        assert total is not None
        add_rows(total, ctx.ids, grad_output)
        return None, None


def add_rows(total: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor) -> None:
    """`total[indices] += rows` in fp32, where indices may repeat. Each device gets the call that is deterministic."""
    if total.is_cpu:
        total.index_add_(0, indices, rows.float())
    else:
        total.index_put_((indices,), rows.float(), accumulate=True)
