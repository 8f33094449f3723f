"""Norms that multiply by 1 + weight. torch's fused ones would need that sum, and so the activations, in fp32."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from mtnlg.model.ops import NormSpec

WIDEST = 8192  # The backward pass keeps a row, and the sums of the weights' gradients, in registers.
_TILE, _PARTS = 2048, 512


class ZeroCenteredNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, spec: NormSpec
    ) -> torch.Tensor:
        ctx.spec = spec
        ctx.save_for_backward(hidden, weight)
        result, (rows, tiles, options) = hidden.new_empty(hidden.shape), _tiling(hidden, spec)
        _normalize[(tiles,)](hidden.contiguous(), weight, bias, result, rows, spec.eps, **options)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        grad, (rows, tiles, options) = hidden.new_empty(hidden.shape), _tiling(hidden, ctx.spec)
        sums = hidden.new_empty(min(tiles, _PARTS), 2, len(weight), dtype=torch.float32)
        _norm_grads[(len(sums),)](
            hidden.contiguous(), weight, grad_output.contiguous(), grad, sums, rows, ctx.spec.eps, **options
        )
        grad_weight, grad_bias = sums.sum(0).to(weight.dtype)
        return grad, grad_weight, grad_bias if ctx.needs_input_grad[2] else None, None


def _tiling(hidden: torch.Tensor, spec: NormSpec) -> tuple[int, int, dict[str, int]]:
    """The number of rows and of tiles, and the kernels' options."""
    rows, columns = hidden.shape[:-1].numel(), triton.next_power_of_2(hidden.shape[-1])
    each = max(1, _TILE // columns)
    options = {"CENTRED": spec.centred, "WIDTH": hidden.shape[-1], "ROWS": each, "COLUMNS": columns}
    return rows, triton.cdiv(rows, each), options | {"num_warps": 8 if columns <= 4096 else 16}


@triton.jit
def _standardized(
    pointers: tl.tensor, inside: tl.tensor, eps: float, CENTRED: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The normed rows, and what each was multiplied by."""
    values = tl.load(pointers, inside, other=0.0).to(tl.float32)
    if CENTRED:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    factors = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    return values * factors, factors


@triton.jit(do_not_specialize=["row_count"])
def _normalize(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, result: tl.tensor, row_count: int, eps: float,
    CENTRED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * WIDTH + columns, (rows < row_count) & (columns < WIDTH)
    normed, _ = _standardized(hidden + at, inside, eps, CENTRED, WIDTH)
    normed *= 1 + tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32)
    if bias is not None:
        normed += tl.load(bias + columns, columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(result + at, normed, inside)


@triton.jit(do_not_specialize=["row_count"])
def _norm_grads(
    hidden: tl.tensor, weight: tl.tensor, grad_output: tl.tensor, grad_input: tl.tensor, sums: tl.tensor,
    row_count: int, eps: float, CENTRED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` is [programs, 2, WIDTH]: each one's part of the weight's gradient, and of the bias's."""
    columns = tl.arange(0, COLUMNS)[None, :]
    gamma = 1 + tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32)
    of_weight, of_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, inside = rows * WIDTH + columns, (rows < row_count) & (columns < WIDTH)
        normed, factors = _standardized(hidden + at, inside, eps, CENTRED, WIDTH)
        grads = tl.load(grad_output + at, inside, other=0.0).to(tl.float32)
        of_weight, of_bias = of_weight + grads * normed, of_bias + grads
        grads *= gamma
        if CENTRED:
            grads -= tl.sum(grads, 1, keep_dims=True) / WIDTH
        grads -= normed * (tl.sum(grads * normed, 1, keep_dims=True) / WIDTH)
        tl.store(grad_input + at, grads * factors, inside)
    own = sums + tl.program_id(0) * 2 * WIDTH + columns
    tl.store(own, tl.sum(of_weight, 0, keep_dims=True), columns < WIDTH)
    tl.store(own + WIDTH, tl.sum(of_bias, 0, keep_dims=True), columns < WIDTH)
