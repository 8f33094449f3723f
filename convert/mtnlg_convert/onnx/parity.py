"""Compares a conversion with its source. One process runs all the ranks, a piece at a time, so any model fits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from mtnlg.checkpoint.reader import Checkpoint
from mtnlg.errors import MtnlgError
from mtnlg.model.linear import ModelContext
from mtnlg.onnx.driver import Buffers, Driver, Runner, run_stage
from mtnlg.onnx.manifest import PiecesManifest, Subgraph
from mtnlg.onnx.trt_engine_cache import EngineCache
from mtnlg.onnx.trt_library import Library
from mtnlg.onnx.trt_runner import TensorRTRunner
from mtnlg.parallel.groups import SingleRankGroup
from mtnlg.parallel.layout import stage_of
from mtnlg.parity.cases import CPU_LENGTH, TOLERANCES, ParityCase, describe_error, logit_error, state_error
from mtnlg.parity.reference_model import ReferenceModel
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.weights.base import Weights
from mtnlg.weights.quantization import Quantization
from mtnlg_convert.onnx.export import FakeGroup
from mtnlg_convert.onnx.reference_runner import ReferenceRunner

_CPU = torch.device("cpu")


class ParityCheck:
    """Raises if an error is over its limit. `report` states the errors of what has been compared."""

    def __init__(
        self, source: Weights, converted: Checkpoint, manifest: PiecesManifest, tokenizer: Tokenizer | None
    ) -> None:
        self.report: list[str] = []
        self._config, self._manifest, self._conversion = source.config, manifest, manifest.conversion
        self._converted, self._case = converted, ParityCase(source.config, tokenizer, CPU_LENGTH)
        self._exact = self._expected = self._reference(source, None)
        if self._conversion.quantize:
            # Quantize the converted weights: the cast to 16 bits moves some of them to the next level.
            self._expected = self._reference(converted, self._conversion.quantize)

    def check_pieces(self, folder: Path) -> None:
        self._compare("ONNX pieces", lambda stage, rank, buffers: ReferenceRunner(folder, buffers), _CPU)

    def check_engines(self, folder: Path, library: Library, device: torch.device) -> None:
        def load_runner(stage: int, rank: int, buffers: Buffers) -> Runner:
            return _OneEngineAtATime(library, EngineCache(folder, stage, rank, self._manifest), buffers)

        self._compare("engines", load_runner, device)

    def _reference(self, weights: Weights, quantize: Quantization | None) -> torch.Tensor:
        model, case = ReferenceModel(weights, SingleRankGroup(), quantize, _CPU), self._case
        return model.run(stage_of(self._config), case.tokens, case.batch(), torch.tensor(case.scored))

    def _run(self, load_runner: Callable[[int, int, Buffers], Runner], device: torch.device) -> torch.Tensor:
        config, case, tp = self._config, self._case, self._conversion.tp
        outputs, batch, rows = [case.tokens.to(device)], case.batch(device), torch.tensor(case.scored).to(device)
        for stage in range(self._conversion.pp):
            drivers = []
            for rank in range(tp):
                program = self._manifest.program(stage, rank)
                model_ctx = ModelContext(config, FakeGroup(rank, tp), device=device)
                runner = partial(load_runner, stage, rank)
                drivers.append(Driver(program, model_ctx, self._converted, len(case.tokens), runner))
            outputs = run_stage(drivers, outputs[0], batch, rows)
        return torch.cat(outputs, 1 if config.generates else 0)

    def _error(self, found: torch.Tensor, expected: torch.Tensor) -> float:
        if not self._config.generates:  # Each rank gives all the states.
            return state_error(found, expected.repeat(self._conversion.tp, 1), SingleRankGroup())
        return logit_error(found, expected, SingleRankGroup())

    def _compare(self, what: str, load_runner: Callable[[int, int, Buffers], Runner], device: torch.device) -> None:
        dtype, quantize = self._conversion.dtype, self._conversion.quantize
        if not self._exact.isfinite().all():
            raise MtnlgError("The source model gives NaN or infinity even in fp32. Use an earlier checkpoint.")
        found = self._run(load_runner, device)
        error, tolerance = self._error(found, self._expected), TOLERANCES[dtype]
        if error > tolerance:
            wider = {"fp16": "Convert with --dtype bf16 or fp32", "bf16": "Convert with --dtype fp32"}
            raise MtnlgError(
                f"In {dtype}, the {what} differ from the source model: they give {describe_error(error, tolerance)}. "
                f"{wider.get(dtype, 'Serve the source model with --backend cuda')}."
            )
        line = f"The {what} match the source model{' rounded alike' * bool(quantize)}: "
        line += f"error {error:.1e}, limit {tolerance:g}."
        if quantize:
            line += f" Against the unrounded model: {self._error(found, self._exact):.1e}."
        self.report.append(line)


class _OneEngineAtATime:
    """A `Runner` for a GPU that could not hold all the ranks' engines."""

    def __init__(self, library: Library, engines: EngineCache, buffers: Buffers) -> None:
        self._load = partial(TensorRTRunner, library, engines, buffers)

    def run(self, piece: Subgraph, count: int) -> None:
        runner = self._load(piece)
        runner.run(piece, count)
        torch.cuda.current_stream().synchronize()  # The engine must outlive its work.
