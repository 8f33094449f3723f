"""Loads a rank's TensorRT engines, after building those that are missing."""

from __future__ import annotations

from functools import partial

import torch

from mtnlg.loader import ModelSource
from mtnlg.model.linear import Parts
from mtnlg.onnx.driver import Driver
from mtnlg.onnx.trt_engine_cache import Engines
from mtnlg.onnx.trt_library import installed_library, load_library
from mtnlg.onnx.trt_runner import TensorRTRunner
from mtnlg.parallel.layout import Stage
from mtnlg_serve.backends.base import BackendOptions, RankLink


def load_engines(source: ModelSource, options: BackendOptions, link: RankLink, parts: Parts, _: Stage) -> Driver:
    torch.cuda.set_device(parts.device)  # TensorRT works on the current device.
    library, engines = load_library(str(installed_library())), Engines(source.folder, link.stage, link.rank)
    engines.prepare(library, library.gpu_label(parts.device), options.step_tokens)
    return Driver(engines.program, parts, options.step_tokens, partial(TensorRTRunner, library, engines))
