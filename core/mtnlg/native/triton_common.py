"""Settings and helpers that the trainer's and the server's Triton kernels share."""

from __future__ import annotations

import os

import triton
import triton.language as tl

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if this is unset, and 3.10 turns it off.

BUSY_PROGRAMS = 512  # Of four warps: about four for each multiprocessor of an A100 or an H100.
INTERPRETED: bool = triton.knobs.runtime.interpret
LOG2_E = tl.constexpr(1.4426950408889634)
_NO_WINDOW = 2**30
_WIDEN = tl.constexpr(INTERPRETED)


def head_parts(size: int) -> tuple[int, int]:
    """Triton's shapes are powers of two: a head of 152 or 160 is 128 + 32, where padding would make it 256."""
    main = max(16, 1 << size.bit_length() - 1)
    return main, max(16, triton.next_power_of_2(size - main)) if size > main else 0


def window_size(window: int | None) -> int:
    """As an int32 to which a position can be added."""
    return min(window or _NO_WINDOW, _NO_WINDOW)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`. fp32 operands keep all their bits."""
    if _WIDEN:  # The interpreter would multiply bf16's bit patterns.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")
