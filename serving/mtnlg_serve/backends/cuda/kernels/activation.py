"""The MLP's non-linearity and its gate, in one pass over memory."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

_BLOCK = tl.constexpr(1024)


def activate(inputs: torch.Tensor, kind: str, gated: bool) -> torch.Tensor:
    """When gated, the first half of the last axis gates the second."""
    result = inputs.new_empty(*inputs.shape[:-1], inputs.shape[-1] // (1 + gated))
    count = result.numel()
    grid = (triton.cdiv(count, _BLOCK.value),)
    _activate[grid](inputs.contiguous(), result, count // result.shape[-1], result.shape[-1], kind, gated)
    return result


@triton.jit(do_not_specialize=["rows"])
def _activate(
    inputs: tl.tensor, result: tl.tensor, rows: int, WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    row = places // WIDTH
    sources, valid = inputs + places + row * (WIDTH if GATED else 0), row < rows
    x = tl.load(sources, valid, other=0.0).to(tl.float32)
    if KIND == "silu":
        x = x / (1 + tl.exp(-x))
    elif KIND == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y.
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(KIND == "relu" or KIND == "relu2")
        x = tl.where(x < 0, 0.0, x)  # A maximum would hide a NaN.
        if KIND == "relu2":
            x *= x
    if GATED:
        x *= tl.load(sources + WIDTH, valid, other=0.0).to(tl.float32)
    tl.store(result + places, x, valid)
