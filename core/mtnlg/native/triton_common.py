"""Settings and helpers that the trainer's and the server's Triton kernels share."""

from __future__ import annotations

import os

import triton
import triton.language as tl

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if this is unset, and 3.10 turns it off.

BUSY_PROGRAMS = 512  # Of four warps: about four for each multiprocessor of an A100 or an H100.
INTERPRETED: bool = triton.knobs.runtime.interpret
_WIDEN = tl.constexpr(INTERPRETED)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`. fp32 operands keep all their bits."""
    if _WIDEN:  # The interpreter would multiply bf16's bit patterns.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")
