"""Runs pieces with onnxruntime, on the CPU."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import, and otherwise reports its use.

import onnxruntime
import torch

from mtnlg.loader import ModelSource
from mtnlg.model.linear import ModelContext
from mtnlg.onnx.driver import Buffers, Driver
from mtnlg.onnx.manifest import Subgraph, read_pieces
from mtnlg.onnx.weights import Verifier
from mtnlg.parallel.layout import Stage
from mtnlg_serve.backends.base import BackendOptions, RankInfo
from mtnlg_serve.backends.reference.rank import TorchRank


def with_onnxruntime(
    cls: type[TorchRank], source: ModelSource, options: BackendOptions, rank_info: RankInfo
) -> TorchRank:
    """The torch back end's decoder or encoder, with pieces in place of the torch model."""
    backend = cls(source, options, rank_info, partial(load_sessions, source, options, rank_info), torch.device("cpu"))
    threads = f"{options.threads} thread{'s' * (options.threads > 1)}"
    backend.description = f"onnxruntime (cpu), {options.precision}, {threads}"
    return backend


def load_sessions(
    source: ModelSource, options: BackendOptions, rank_info: RankInfo, model_ctx: ModelContext, _: Stage
) -> Driver:
    program = read_pieces(source.folder).program(rank_info.stage, rank_info.rank)
    runner = partial(OnnxRuntimeRunner, source.folder, program.pieces, options.threads)
    return Driver(program, model_ctx, source.weights(), options.step_tokens, runner)


class OnnxRuntimeRunner:
    def __init__(self, folder: Path, pieces: list[Subgraph], threads: int, buffers: Buffers) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        # Each piece has its own threads and memory, which must not linger while the others run.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # By default, a matmul with quantized weights may round its inputs to 8 bits too.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        verifier = Verifier(folder)
        self._sessions = {
            piece.file: onnxruntime.InferenceSession(verifier.checked(piece), options, ["CPUExecutionProvider"])
            for piece in pieces
        }
        self._arrays = {name: buffer.numpy() for name, buffer in buffers.items()}

    def run(self, piece: Subgraph, count: int) -> None:
        inputs = {name: self._arrays[name][:count] for name in piece.inputs}
        for name, result in zip(piece.outputs, self._sessions[piece.file].run(piece.outputs, inputs), strict=True):
            self._arrays[name][:count] = result
