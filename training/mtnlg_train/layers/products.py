"""Matrix products in the fastest way that the device has, and the place where weight gradients add up."""

from __future__ import annotations

from functools import cache

import torch

from mtnlg.native.builds import cpu_flags
from mtnlg_train.layers.native import NativeKernels, native_kernels

_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


def arithmetic_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """fp32 where the device has no instructions for `dtype`: the same exact products, far faster than torch's way."""
    native = device.type != "cpu" or (dtype == torch.bfloat16 and _BF16_FLAGS & cpu_flags())
    return dtype if native else torch.float32


@cache
def _own_product() -> NativeKernels | None:
    kernels = native_kernels()
    return kernels if kernels and kernels.variant != "portable" else None  # torch's BLAS beats four lanes.


def _fp32_product(a: torch.Tensor, b: torch.Tensor, addend: torch.Tensor | None, out: torch.Tensor) -> torch.Tensor:
    if out.is_cpu and a.numel() and (kernels := _own_product()):
        kernels.product(a, b, addend, out)
        return out
    return torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)


def multiply(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`a @ b + bias`, outside autograd."""
    if arithmetic_type(a.dtype, a.device) != torch.float32:
        return a @ b if bias is None else torch.addmm(bias, a, b)
    out = a.new_empty(len(a), b.shape[1], dtype=torch.float32)
    return _fp32_product(a.float(), b.float(), None if bias is None else bias.float(), out).to(a.dtype)


def accumulate(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """`total += a @ b`, for a contiguous fp32 total."""
    if arithmetic_type(a.dtype, a.device) == torch.float32:
        _fp32_product(a.float(), b.float(), total, total)
        return
    rows = max(
        1024, (1 << (21 if total.is_cpu else 26)) // total.shape[1]
    )  # Each rounded part is added from the cache.
    for part, factors in zip(total.split(rows), a.split(rows), strict=True):
        part.add_(factors @ b)


def main_gradient(weight: torch.Tensor) -> torch.Tensor | None:
    """The fp32 sum that the trainer keeps for `weight`. Whoever adds to it gives autograd None."""
    return getattr(weight, "main_grad", None)
