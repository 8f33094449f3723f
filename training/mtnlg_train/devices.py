"""Chooses a rank's device and thread count, and tunes malloc."""

from __future__ import annotations

import ctypes
import os
from typing import Literal

import torch

from mtnlg.errors import MtnlgError
from mtnlg.utils.gpus import may_have_gpu, missing_for_triton, probe_gpus
from mtnlg_train.layers.native import chosen_variant

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_accelerator(local_ranks: int) -> Literal["cpu", "cuda"]:
    """GPUs if there are any. Call this before importing DeepSpeed, which would otherwise make its own choice."""
    gpus = len(probe_gpus())
    if 0 < gpus < local_ranks:
        raise MtnlgError(
            f"{local_ranks} ranks need a GPU each, and this host has {gpus}. "
            "Use a smaller layout, or set CUDA_VISIBLE_DEVICES= (empty) to train on the CPU."
        )
    if gpus and (missing := missing_for_triton()):
        raise MtnlgError(f"Training on a GPU needs {missing}")
    accelerator: Literal["cpu", "cuda"] = "cuda" if gpus else "cpu"
    os.environ["DS_ACCELERATOR"] = accelerator
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for large tensors; read at the first allocation.
    return accelerator


def claim_device(local_rank: int, local_ranks: int) -> torch.device:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    if not may_have_gpu():
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def tune_heap(thrifty: bool) -> None:
    """Makes glibc keep freed tensors, as a fresh mapping costs a page fault for every page.

    `thrifty` is for ZeRO-3, whose short-lived gathered weights would fragment the heap.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 1 << 20 if thrifty else 32 << 20)  # 32 MiB is glibc's limit.
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def describe_device(device: torch.device) -> str:
    if device.type != "cpu":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    variant, warning = chosen_variant()
    if variant is None:
        return "cpu (slow: install gcc, then mtnlg again, to build its kernels)"
    return f"cpu ({variant}. Warning: {warning})" if warning else f"cpu ({variant})"
