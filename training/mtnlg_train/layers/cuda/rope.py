"""RoPE in one pass. Its gradient is the rotation the other way."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl


class Rotation(torch.autograd.Function):
    """`apply_rope`."""

    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.cos_sin = cos, sin
        return _rotated(heads, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = ctx.cos_sin
        return _rotated(grad_output, cos, sin, -1.0), None, None


def _rotated(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, sign: float) -> torch.Tensor:
    heads = heads if heads[0].is_contiguous() else heads.contiguous()
    (tokens, count, size), pairs, result = heads.shape, cos.shape[1], heads.new_empty(heads.shape)
    rows = max(1, 2048 // triton.next_power_of_2(size))
    _rotate[(triton.cdiv(tokens * count, rows),)](
        heads, result, cos, sin, tokens, sign, heads.stride(0), count, size, pairs, rows,
        triton.next_power_of_2(pairs), triton.next_power_of_2(size - 2 * pairs),
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["token_count"])
def _rotate(
    heads: tl.tensor, result: tl.tensor, cosines: tl.tensor, sines: tl.tensor, token_count: int, sign: float,
    TOKEN_STRIDE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    ROWS: tl.constexpr, TURNED: tl.constexpr, KEPT: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token. TURNED and KEPT are powers of two that hold its pairs and its other features."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens, pairs = (rows // HEADS).to(tl.int64), tl.arange(0, TURNED)[None, :]
    source = heads + tokens * TOKEN_STRIDE + rows % HEADS * SIZE
    target, inside = result + rows.to(tl.int64) * SIZE, (tokens < token_count) & (pairs < PAIRS)
    cos, sin = tl.load(cosines + tokens * PAIRS + pairs, inside), tl.load(sines + tokens * PAIRS + pairs, inside) * sign
    first = tl.load(source + pairs, inside).to(tl.float32)
    second = tl.load(source + PAIRS + pairs, inside).to(tl.float32)
    tl.store(target + pairs, first * cos - second * sin, inside)
    tl.store(target + PAIRS + pairs, second * cos + first * sin, inside)
    if SIZE > 2 * PAIRS:
        others = 2 * PAIRS + tl.arange(0, KEPT)[None, :]
        copied = (tokens < token_count) & (others < SIZE)
        tl.store(target + others, tl.load(source + others, copied), copied)
