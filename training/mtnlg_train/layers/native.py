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
    def of(cls, tensor: torch.Tensor) -> _Matrix:
        return cls(tensor.data_ptr(), *tensor.stride()[:2])


class _Attention(ctypes.Structure):
    _fields_ = (
        ("matrices", _Matrix * 8),
        *((name, c_void_p) for name in ("log_sums", "first", "scratch")),
        *((name, c_int64) for name in ("sequences", "length", "heads", "kv_heads", "head_size", "threads")),
        ("scale", c_float),
    )


class NativeKernels:
    def __init__(self, variant: str) -> None:
        self.variant, self._scratch = variant, torch.empty(0)
        self._library = library = ctypes.CDLL(str(builds.library_path(_FOLDER, variant)))
        library.product.argtypes = [*[POINTER(_Matrix)] * 4, *[c_int64] * 3, c_void_p, c_int64]
        library.gelu_tanh.argtypes = [*[c_void_p] * 3, *[c_int64] * 3]
        library.exponentiate.argtypes = [*[c_void_p] * 3, *[c_int64] * 4]
        library.attention_scratch.argtypes = [c_int64, c_int64]
        library.product_scratch.restype = library.attention_scratch.restype = c_int64

    def _scratch_for(self, floats: int) -> tuple[int, int]:
        threads = torch.get_num_threads()
        if len(self._scratch) < threads * floats:
            self._scratch = torch.empty(threads * floats)
        return self._scratch.data_ptr(), threads

    def product(self, a: torch.Tensor, b: torch.Tensor, addend: torch.Tensor | None, out: torch.Tensor) -> None:
        """`out = a @ b + addend` in fp32. `addend` is a bias or `out` itself, and both have contiguous rows."""
        a = a if 1 in a.stride() else a.contiguous()
        added = None if addend is None else _Matrix.of(addend.expand(out.shape))
        matrices = _Matrix.of(a), _Matrix.of(b), added, _Matrix.of(out)
        self._library.product(*matrices, *a.shape, b.shape[1], *self._scratch_for(self._library.product_scratch()))

    def gelu_tanh(self, inputs: torch.Tensor, gradient: torch.Tensor | None = None) -> torch.Tensor:
        """The activation, or with the output's `gradient` the input's. Both are contiguous."""
        result, slope = torch.empty_like(inputs), None if gradient is None else gradient.data_ptr()
        sizes = inputs.numel(), inputs.dtype == torch.bfloat16, torch.get_num_threads()
        self._library.gelu_tanh(inputs.data_ptr(), slope, result.data_ptr(), *sizes)
        return result

    def exponentiate(self, logits: torch.Tensor, tops: torch.Tensor) -> torch.Tensor:
        """Replace contiguous logits by exp(logit - top), and return each row's sum."""
        sums = torch.empty(len(logits))
        sizes = *logits.shape, logits.dtype == torch.bfloat16, torch.get_num_threads()
        self._library.exponentiate(logits.data_ptr(), tops.data_ptr(), sums.data_ptr(), *sizes)
        return sums

    def attention(self, tensors: list[torch.Tensor], log_sums: torch.Tensor, first: torch.Tensor, scale: float) -> None:
        """Fill the last of query, key, value and output; or, where their gradients follow, the last three of those.

        Each is fp32 [tokens, heads, head_size], with contiguous tokens. attention.c describes the rest.
        """
        (sequences, length), (_, heads, head_size) = first.shape, tensors[0].shape
        scratch, threads = self._scratch_for(self._library.attention_scratch(length, head_size))
        matrices = (_Matrix * 8)(*(_Matrix(tensor.data_ptr(), tensor.stride(0), 1) for tensor in tensors))
        sizes = sequences, length, heads, tensors[1].shape[1], head_size, threads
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
