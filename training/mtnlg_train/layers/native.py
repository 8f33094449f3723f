"""Calls the trainer's C kernels, which share torch's threads."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch

from mtnlg.native import builds

_FOLDER = Path(__file__).parent


class _Matrix(ctypes.Structure):
    _fields_ = (("values", c_void_p), ("row", c_int64), ("column", c_int64))

    @classmethod
    def of(cls, tensor: torch.Tensor | None) -> _Matrix:
        return cls() if tensor is None else cls(tensor.data_ptr(), *tensor.stride()[:2])


class _Product(ctypes.Structure):
    _fields_ = (("matrices", _Matrix * 5), *((name, c_int64) for name in ("rows", "depth", "columns", "paired")))


class _Attention(ctypes.Structure):
    _fields_ = (
        ("matrices", _Matrix * 8),
        *((name, c_void_p) for name in ("log_sums", "first", "scratch")),
        *((name, c_int64) for name in ("sequences", "length", "heads", "kv_heads", "head_size", "threads", "bf16")),
        ("scale", c_float),
    )


class NativeKernels:
    def __init__(self, variant: str) -> None:
        self.variant, self._scratch = variant, torch.empty(0)
        self._library = library = ctypes.CDLL(str(builds.library_path(_FOLDER, variant)))
        library.product.argtypes = [POINTER(_Product), c_void_p, c_int64]
        library.gelu_tanh.argtypes = [*[c_void_p] * 3, *[c_int64] * 3]
        library.exponentiate.argtypes = [*[c_void_p] * 3, *[c_int64] * 4]
        library.attention_scratch.argtypes = [c_int64, c_int64]
        library.product_scratch.restype = library.attention_scratch.restype = c_int64
        library.product_depth.restype = c_int64
        self._bf16_depth = library.product_depth()
        self.multiplies_bf16 = self._bf16_depth > 0

    def _scratch_for(self, floats: int) -> tuple[int, int]:
        threads = torch.get_num_threads()
        if len(self._scratch) < threads * floats:
            self._scratch = torch.empty(threads * floats)
        return self._scratch.data_ptr(), threads

    def product(self, a: torch.Tensor, b: torch.Tensor, addend: torch.Tensor | None, out: torch.Tensor) -> None:
        """`out = a @ b + addend`, summed in fp32. `addend` is an fp32 bias or `out`; both have contiguous rows.

        All are fp32; but with `multiplies_bf16`, `a` and `b` may be bf16, and then `out` may be too.
        """
        a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
        sums, rounded = (out, None) if out.dtype == torch.float32 else (None, out)
        if sums is None and len(b) > self._bf16_depth:
            sums = torch.empty(out.shape)
        matrices = map(_Matrix.of, (a, b, None if addend is None else addend.expand(out.shape), sums, rounded))
        job = _Product(tuple(matrices), *a.shape, b.shape[1], a.dtype == torch.bfloat16)
        self._library.product(job, *self._scratch_for(self._library.product_scratch()))

    def gelu_tanh(self, inputs: torch.Tensor, gradient: torch.Tensor | None = None) -> torch.Tensor:
        """The activation, or with the output's `gradient` the input's. Both are contiguous."""
        result, grad = torch.empty_like(inputs), None if gradient is None else gradient.data_ptr()
        sizes = inputs.numel(), inputs.dtype == torch.bfloat16, torch.get_num_threads()
        self._library.gelu_tanh(inputs.data_ptr(), grad, result.data_ptr(), *sizes)
        return result

    def exponentiate(self, logits: torch.Tensor, tops: torch.Tensor) -> torch.Tensor:
        """Replace contiguous logits by exp(logit - top), and return each row's sum."""
        sums = torch.empty(len(logits))
        sizes = *logits.shape, logits.dtype == torch.bfloat16, torch.get_num_threads()
        self._library.exponentiate(logits.data_ptr(), tops.data_ptr(), sums.data_ptr(), *sizes)
        return sums

    def attention(self, tensors: list[torch.Tensor], log_sums: torch.Tensor, first: torch.Tensor, scale: float) -> None:
        """Fill the last of query, key, value and output; or, where their gradients follow, the last three of those.

        All are fp32 or all bf16, [tokens, heads, head_size], with contiguous tokens. attention.c describes the rest.
        """
        (sequences, length), (_, heads, head_size) = first.shape, tensors[0].shape
        scratch, threads = self._scratch_for(self._library.attention_scratch(length, head_size))
        matrices = (_Matrix * 8)(*(_Matrix(tensor.data_ptr(), tensor.stride(0), 1) for tensor in tensors))
        sizes = sequences, length, heads, tensors[1].shape[1], head_size, threads, tensors[0].dtype == torch.bfloat16
        job = _Attention(matrices, log_sums.data_ptr(), first.data_ptr(), scratch, *sizes, scale)
        (self._library.attention_forward if len(tensors) == 4 else self._library.attention_backward)(ctypes.byref(job))


def usable_variants() -> list[str]:
    return builds.usable_variants(_FOLDER)


@cache
def native_kernels() -> NativeKernels | None:
    """The fastest build that this CPU can run; None if the install had no compiler."""
    return next(map(NativeKernels, usable_variants()), None)


def kernels_for(tensor: torch.Tensor) -> NativeKernels | None:
    """The kernels, if their element-wise passes take `tensor`."""
    return native_kernels() if tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16) else None
