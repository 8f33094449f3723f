"""The back ends that run a converted folder's ONNX pieces. Importing this does not import torch."""

from __future__ import annotations

import shlex
from functools import partial
from importlib.util import find_spec

from mtnlg.errors import MtnlgError
from mtnlg.pieces.engines import Engines
from mtnlg.pieces.library import INSTALL, installed_library
from mtnlg.source import ModelSource
from mtnlg_serve.backends.base import Backend, BackendOptions, RankLink


def obstacle(name: str, source: ModelSource, gpu: bool) -> str | None:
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


def build_piecewise(name: str, source: ModelSource, options: BackendOptions, link: RankLink) -> Backend:
    import torch

    if problem := obstacle(name, source, name == "tensorrt" and torch.cuda.is_available()):
        raise MtnlgError(problem)
    assert source.pieces is not None
    source.pieces.check(source.folder, tp=link.size, pp=link.stages, dtype=options.dtype, quantize=options.quantize)
    precision = " ".join(
        filter(None, [options.dtype, source.pieces.quantize and f"with {source.pieces.quantize} weights"])
    )
    backend: Backend
    if name == "onnxruntime":
        from mtnlg_serve.backends.piecewise.onnxruntime_runner import load_sessions
        from mtnlg_serve.backends.reference.backend import TorchBackend

        backend = TorchBackend(
            source, options, link, partial(load_sessions, source, options, link), torch.device("cpu")
        )
        backend.description = f"onnxruntime (cpu), {precision}, {options.threads} thread{'s' * (options.threads > 1)}"
    else:
        from mtnlg_serve.backends.cuda.backend import CudaBackend
        from mtnlg_serve.backends.piecewise.tensorrt_runner import load_engines

        backend = CudaBackend(source, options, link, partial(load_engines, source, options, link))
        backend.description = f"{installed_library()} ({torch.cuda.get_device_name(backend.device)}), {precision}"
    return backend


def engines_checked(source: ModelSource, link: RankLink) -> bool:
    """Whether this rank's engines have passed the comparison with the reference since they were built."""
    return Engines(source.folder, link.stage, link.rank).checked()


def record_check(source: ModelSource, link: RankLink) -> None:
    Engines(source.folder, link.stage, link.rank).record_check()
