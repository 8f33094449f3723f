"""Picks the device, the thread count and the matrix product for this host."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal

import torch
from torch.nn import functional

from mtnlg.errors import MtnlgError
from mtnlg.parallel import LinearKernel

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NATIVE_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


def choose_accelerator(ranks_here: int) -> Literal["cpu", "cuda"]:
    """GPUs if there are any. Call this before importing DeepSpeed, which would otherwise make its own choice."""
    gpus = torch.cuda.device_count()
    if 0 < gpus < ranks_here:
        raise MtnlgError(
            f"{ranks_here} ranks need a GPU each, and this host has {gpus}. "
            "Use a smaller layout, or set CUDA_VISIBLE_DEVICES= (empty) to train on the CPU."
        )
    accelerator: Literal["cpu", "cuda"] = "cuda" if gpus else "cpu"
    os.environ["DS_ACCELERATOR"] = accelerator
    return accelerator


def claim_device(local_rank: int, local_ranks: int) -> torch.device:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    if not torch.cuda.device_count():
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def linear_kernel(device: torch.device, dtype: torch.dtype) -> LinearKernel:
    emulated = device.type == "cpu" and dtype == torch.bfloat16 and not _NATIVE_BF16_FLAGS & _cpu_flags()
    return linear_through_fp32 if emulated else functional.linear


def linear_through_fp32(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """What a bf16 unit computes: exact products, summed in fp32 and rounded once. torch's own emulation is slow."""
    return functional.linear(inputs.float(), weight.float(), None if bias is None else bias.float()).to(inputs.dtype)


def _cpu_flags() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split())
