"""LayerNorm and RMSNorm, with the residual add before them, in one pass over memory."""

from __future__ import annotations

from typing import cast

import torch
import triton
import triton.language as tl

from mtnlg.model.ops import NormSpec

_PROGRAM_ELEMENTS = 1024  # Narrow rows, such as heads, share a program.


def norm(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    spec: NormSpec,
    variances: torch.Tensor | None = None,
) -> torch.Tensor:
    """Over the last axis of [tokens, size] or [tokens, heads, size]. `variances`, if given, replace the rows' own."""
    return _launch(inputs, None, weight, bias, spec, variances)[1]


def add_and_norm(
    residual: torch.Tensor, branch: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, spec: NormSpec
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum, and its norm."""
    total, normed = _launch(residual, branch.contiguous(), weight, bias, spec, None)
    return cast(torch.Tensor, total), normed


def _launch(
    inputs: torch.Tensor,
    branch: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    spec: NormSpec,
    variances: torch.Tensor | None,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    inputs, size = inputs if inputs[:1].is_contiguous() else inputs.contiguous(), inputs.shape[-1]
    total, normed = None if branch is None else inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape)
    block, count = triton.next_power_of_2(size), inputs.numel() // size
    rows = max(1, _PROGRAM_ELEMENTS // block)
    _norm[(triton.cdiv(count, rows),)](
        inputs, branch, weight, bias, variances, total, normed, count, inputs.stride(0), spec.eps,
        HEADS=inputs.shape[1:-1].numel(), SIZE=size, CENTRED=spec.centred, ADDS_ONE=spec.zero_centered_gamma,
        ROWS=rows, BLOCK=block, num_warps=min(16, rows * block // 256),
    )  # fmt: skip
    return total, normed


@triton.jit(do_not_specialize=["count"])
def _norm(
    inputs: tl.tensor, branch: tl.tensor, weight: tl.tensor, bias: tl.tensor, variances: tl.tensor,
    total: tl.tensor, normed: tl.tensor, count: int, TOKEN_STRIDE: tl.constexpr, eps: float,
    HEADS: tl.constexpr, SIZE: tl.constexpr, CENTRED: tl.constexpr, ADDS_ONE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows, features = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    valid, offsets = (rows < count) & (features < SIZE), rows * SIZE + features
    x = tl.load(inputs + rows // HEADS * TOKEN_STRIDE + rows % HEADS * SIZE + features, valid, other=0.0).to(tl.float32)
    if branch is not None:
        # Rounded as it is stored, so that the norm is the same wherever a pipeline stage begins.
        rounded = (x + tl.load(branch + offsets, valid, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, valid)
        x = rounded.to(tl.float32)
    if CENTRED:
        x = tl.where(features < SIZE, x - tl.sum(x, 1, keep_dims=True) / SIZE, 0.0)
    if variances is None:
        variance = tl.sum(x * x, 1, keep_dims=True) / SIZE
    else:
        variance = tl.load(variances + rows, rows < count, other=1.0)
    gamma = tl.load(weight + features, features < SIZE, other=0.0).to(tl.float32)
    x = x * tl.rsqrt(variance + eps) * (gamma + 1 if ADDS_ONE else gamma)
    if bias is not None:
        x += tl.load(bias + features, features < SIZE, other=0.0).to(tl.float32)
    tl.store(normed + offsets, x, valid)
