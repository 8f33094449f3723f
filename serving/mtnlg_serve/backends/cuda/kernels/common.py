"""What several kernels use."""

from __future__ import annotations

import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret
_WIDEN = tl.constexpr(INTERPRETED)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`. fp32 operands keep all their bits."""
    if _WIDEN:  # The interpreter would multiply bf16's bit patterns.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")
