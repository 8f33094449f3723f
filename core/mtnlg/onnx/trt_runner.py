"""Runs pieces as TensorRT engines, on torch's buffers and torch's current stream."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch

from mtnlg.errors import MtnlgError
from mtnlg.onnx.driver import Buffers
from mtnlg.onnx.manifest import INPUTS, Subgraph
from mtnlg.onnx.trt_builder import LARGE_PROFILE, SMALL_PROFILE
from mtnlg.onnx.trt_engine_cache import EngineCache
from mtnlg.onnx.trt_library import Library

# TensorRT does not say what a context takes beside its scratch memory. This is an allowance, and is not measured.
_CONTEXT_BYTES = 1 << 20


def context_sizes(tokens: int) -> list[int]:
    """The row counts to which steps of up to `tokens` are padded. They are closer where matmuls are compute-bound."""
    large = (size << doublings for doublings in range(tokens.bit_length()) for size in (128, 192))
    return [*(size for size in (1, 8, 16, 32, 64, *large) if size < tokens), tokens]


def context_bytes(pieces: int, tokens: int) -> int:
    return pieces * len(context_sizes(tokens)) * _CONTEXT_BYTES


class TensorRTRunner:
    """Each engine has an execution context for each of a few sizes, all made and run once before the first step.

    So no step changes a shape, which is slow and would spoil a CUDA graph, and none allocates beside a full KV cache.
    """

    def __init__(self, library: Library, engines: EngineCache, buffers: Buffers, only: Subgraph | None = None) -> None:
        """It loads all of the rank's pieces, or `only` one, for one size."""
        self._library, self._buffers, self._small = library, buffers, engines.sizes.small
        self._runtime = library.check(library.api.Runtime(library.logger), "start")  # It must outlive its engines.
        pieces, tokens = [only] if only else engines.program.pieces, len(buffers[INPUTS])
        self._engines = {piece.file: self._load(engines, piece) for piece in pieces}
        # Pieces run one after another on one stream, so they can all work in the same memory.
        size = max(1, *(engine.device_memory_size_v2 for engine in self._engines.values()))
        self._scratch = torch.empty(size, dtype=torch.uint8, device=buffers[INPUTS].device)
        self._sizes: Sequence[int] = [tokens] if only else context_sizes(tokens)
        self._contexts = {piece.file: [self._context(piece, rows) for rows in self._sizes] for piece in pieces}

    def _load(self, engines: EngineCache, piece: Subgraph) -> Any:
        plan = engines.read(piece)
        try:
            return self._library.check(self._runtime.deserialize_cuda_engine(plan), f"load the engine of {piece.file}")
        except MtnlgError as error:
            raise MtnlgError(f"{error}. Is the GPU's memory full? If not: {engines.how_to_rebuild()}") from None

    def run(self, piece: Subgraph, count: int) -> None:
        """A piece never mixes rows, so those of the padding may hold anything."""
        self._execute(piece, self._contexts[piece.file][bisect_left(self._sizes, count)])

    def _execute(self, piece: Subgraph, context: Any) -> None:
        self._library.check(context.execute_async_v3(torch.cuda.current_stream().cuda_stream), f"run {piece.file}")

    def _context(self, piece: Subgraph, rows: int) -> Any:
        check, strategy = self._library.check, self._library.api.ExecutionContextAllocationStrategy.USER_MANAGED
        context = check(
            self._engines[piece.file].create_execution_context(strategy), f"make a context for {piece.file}"
        )
        profile, stream = SMALL_PROFILE if rows <= self._small else LARGE_PROFILE, torch.cuda.current_stream()
        check(context.set_optimization_profile_async(profile, stream.cuda_stream), f"choose a profile of {piece.file}")
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        for name in (*piece.inputs, *piece.outputs):
            check(context.set_tensor_address(name, self._buffers[name].data_ptr()), f"bind {name} of {piece.file}")
        for name in piece.inputs:
            shape = (rows, *self._buffers[name].shape[1:])
            check(context.set_input_shape(name, shape), f"give {piece.file} {rows} tokens")
        self._execute(piece, context)  # The first run does work that a graph cannot capture.
        return context
