"""Picks and builds a back end. Picking one does not import torch."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg.source import ModelSource
from mtnlg_serve.backends.base import Backend, BackendOptions, RankLink
from mtnlg_serve.settings import Settings

_NOT_BUILT = "The cpu back end's kernels were not built"
_HOW_TO_BUILD = "Install a C compiler, then install mtnlg again."


class Choice(NamedTuple):
    name: Literal["cpu", "torch"]
    warning: str | None = None


def may_have_gpu() -> bool:
    """False where torch is sure to find no GPU: there is no NVIDIA, AMD or WSL driver."""
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))


def choose_backend(settings: Settings, gpu: bool) -> Choice:
    cpu_only = "--quantize" if settings.quantize else "--kernels" if settings.kernels else None
    if settings.backend == "torch" or (settings.backend is None and gpu):
        if cpu_only:
            raise MtnlgError(f"The torch back end does not take {cpu_only}. Drop it, or use --backend cpu.")
        return Choice("torch")

    from mtnlg_serve.backends.cpu.library import choose_variant

    if choose_variant(settings.kernels) is None:
        if settings.backend or cpu_only:
            raise MtnlgError(f"{_NOT_BUILT}, and {cpu_only or '--backend cpu'} needs them. {_HOW_TO_BUILD}")
        return Choice("torch", f"{_NOT_BUILT}, so the slower torch back end runs. {_HOW_TO_BUILD}")
    if settings.dtype == "fp16":
        raise MtnlgError("The cpu back end has no fp16. Use --dtype bf16 or fp32, or --backend torch.")
    return Choice("cpu")


def build_backend(choice: Choice, source: ModelSource, options: BackendOptions, link: RankLink) -> Backend:
    if choice.name == "cpu":
        from mtnlg_serve.backends.cpu.backend import CpuBackend

        return CpuBackend(source, options, link)

    from mtnlg_serve.backends.reference.backend import TorchBackend

    return TorchBackend(source, options, link)
