"""Loads a rank's TensorRT engines, after building those that are missing."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch

from mtnlg.loader import ModelSource
from mtnlg.model.linear import ModelContext
from mtnlg.onnx.driver import Driver
from mtnlg.onnx.trt_engine_cache import EngineCache
from mtnlg.onnx.trt_library import installed_library, load_library
from mtnlg.onnx.trt_runner import TensorRTRunner
from mtnlg.parallel.layout import Stage
from mtnlg_serve.backends.base import BackendOptions, RankInfo

if TYPE_CHECKING:
    from mtnlg_serve.backends.cuda.rank import CudaRank


def with_tensorrt(cls: type[CudaRank], source: ModelSource, options: BackendOptions, rank_info: RankInfo) -> CudaRank:
    """The cuda back end's decoder or encoder, with engines in place of the torch model."""
    backend = cls(source, options, rank_info, partial(load_engines, source, options, rank_info))
    backend.description = f"{installed_library()} ({torch.cuda.get_device_name(backend.device)}), {options.precision}"
    return backend


def load_engines(
    source: ModelSource, options: BackendOptions, rank_info: RankInfo, model_ctx: ModelContext, _: Stage
) -> Driver:
    torch.cuda.set_device(model_ctx.device)  # TensorRT works on the current device.
    library = load_library(str(installed_library()))
    engines = EngineCache(source.folder, rank_info.stage, rank_info.rank)
    engines.prepare(library, library.gpu_label(model_ctx.device), options.step_tokens)
    runner = partial(TensorRTRunner, library, engines)
    return Driver(engines.program, model_ctx, source.weights(), options.step_tokens, runner)
