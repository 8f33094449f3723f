"""Builds the onnxruntime and tensorrt back ends. Importing this does not import torch."""

from __future__ import annotations

import shlex
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeVar

from mtnlg.errors import MtnlgError
from mtnlg.loader import ModelSource
from mtnlg.onnx.trt_engine_cache import EngineCache
from mtnlg.onnx.trt_library import INSTALL, installed_library
from mtnlg_serve.backends.base import BackendOptions, RankInfo

if TYPE_CHECKING:
    from mtnlg_serve.backends.cuda.rank import CudaRank
    from mtnlg_serve.backends.reference.rank import TorchRank


_OnCpu = TypeVar("_OnCpu", bound="TorchRank")
_OnGpu = TypeVar("_OnGpu", bound="CudaRank")


def why_pieces_cannot_run(name: str, source: ModelSource, gpu: bool) -> str | None:
    """Why back end `name`, tensorrt or onnxruntime, cannot serve `source`, and the fix; None if it can."""
    if name == "tensorrt" and not gpu:
        return "The tensorrt back end needs an NVIDIA GPU, and there is none. Use --backend onnxruntime or cpu."
    if source.pieces is None:
        command = f"mtnlg-convert {shlex.quote(str(source.folder))} DEST --to tensorrt"
        return f"The {name} back end needs a converted model. Run `{command}`, and serve DEST."
    if name == "tensorrt":
        return None if installed_library() else f"The tensorrt back end needs TensorRT. {INSTALL}"
    if source.pieces.dtype == "bf16":
        return f"onnxruntime cannot run bf16, the type of {source.folder}. Convert again with --dtype fp32 or fp16."
    if not find_spec("onnxruntime"):
        return "The onnxruntime back end needs onnxruntime. Install it with: pip install 'mtnlg[onnx]'"
    return None


def with_onnxruntime(cls: type[_OnCpu], source: ModelSource, options: BackendOptions, rank_info: RankInfo) -> _OnCpu:
    """The torch back end's decoder or encoder, with pieces in place of the torch model."""
    precision = _checked_precision("onnxruntime", source, options, rank_info)

    import torch

    from mtnlg_serve.backends.onnx.onnxruntime import load_sessions

    backend = cls(source, options, rank_info, partial(load_sessions, source, options, rank_info), torch.device("cpu"))
    backend.description = f"onnxruntime (cpu), {precision}, {options.threads} thread{'s' * (options.threads > 1)}"
    return backend


def with_tensorrt(cls: type[_OnGpu], source: ModelSource, options: BackendOptions, rank_info: RankInfo) -> _OnGpu:
    """The cuda back end's decoder or encoder, with engines in place of the torch model."""
    precision = _checked_precision("tensorrt", source, options, rank_info)

    import torch

    from mtnlg_serve.backends.onnx.tensorrt import load_engines

    backend = cls(source, options, rank_info, partial(load_engines, source, options, rank_info))
    backend.description = f"{installed_library()} ({torch.cuda.get_device_name(backend.device)}), {precision}"
    return backend


def _checked_precision(name: str, source: ModelSource, options: BackendOptions, rank_info: RankInfo) -> str:
    import torch

    if reason := why_pieces_cannot_run(name, source, name == "tensorrt" and torch.cuda.is_available()):
        raise MtnlgError(reason)
    assert source.pieces is not None
    source.pieces.check(
        source.folder, tp=rank_info.size, pp=rank_info.stages, dtype=options.dtype, quantize=options.quantize
    )
    return options.dtype + f" with {source.pieces.quantize} weights" * bool(source.pieces.quantize)


def engines_checked(source: ModelSource, rank_info: RankInfo) -> bool:
    """Whether this rank's engines have passed the parity check since they were built."""
    return EngineCache(source.folder, rank_info.stage, rank_info.rank).checked()


def record_check(source: ModelSource, rank_info: RankInfo) -> None:
    EngineCache(source.folder, rank_info.stage, rank_info.rank).record_check()
