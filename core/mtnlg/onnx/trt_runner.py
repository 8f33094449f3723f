"""Runs pieces as TensorRT engines, on torch's buffers and torch's current stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mtnlg.errors import MtnlgError
from mtnlg.onnx.driver import Buffers
from mtnlg.onnx.manifest import INPUTS, Subgraph
from mtnlg.onnx.trt_builder import LARGE_PROFILE, SMALL_PROFILE
from mtnlg.onnx.trt_engine_cache import EngineCache
from mtnlg.onnx.trt_library import Library


@dataclass
class _Context:
    handle: Any
    count: int = 0  # The rows that it last ran.


@dataclass
class _Engine:
    """A CUDA graph keeps its execution context's state, so a captured context can never be reshaped."""

    handle: Any
    reshapable: dict[int, _Context] = field(default_factory=dict)  # By profile.
    captured: dict[int, _Context] = field(default_factory=dict)  # By count.


class TensorRTRunner:
    def __init__(
        self, library: Library, engines: EngineCache, buffers: Buffers, pieces: Sequence[Subgraph] = ()
    ) -> None:
        """It loads `pieces`, by default all of the rank's."""
        self._library, self._buffers, self._small = library, buffers, engines.sizes.small
        self._runtime = library.check(library.api.Runtime(library.logger), "start")  # It must outlive its engines.
        self._engines = {piece.file: _Engine(self._load(engines, piece)) for piece in pieces or engines.program.pieces}
        # Pieces run one after another on one stream, so they can all work in the same memory.
        size = max(1, *(engine.handle.device_memory_size_v2 for engine in self._engines.values()))
        self._scratch = torch.empty(size, dtype=torch.uint8, device=buffers[INPUTS].device)

    def _load(self, engines: EngineCache, piece: Subgraph) -> Any:
        plan = engines.read(piece)
        try:
            return self._library.check(self._runtime.deserialize_cuda_engine(plan), f"load the engine of {piece.file}")
        except MtnlgError as error:
            raise MtnlgError(f"{error}. Is the GPU's memory full? If not: {engines.how_to_rebuild()}") from None

    def run(self, piece: Subgraph, count: int) -> None:
        engine, stream = self._engines[piece.file], torch.cuda.current_stream().cuda_stream
        context = engine.captured.get(count) or self._context(engine, piece, count, stream)
        self._library.check(context.handle.execute_async_v3(stream), f"run {piece.file} on {count} tokens")

    def _context(self, engine: _Engine, piece: Subgraph, count: int, stream: int) -> _Context:
        profile = SMALL_PROFILE if count <= self._small else LARGE_PROFILE
        context = engine.reshapable.get(profile)
        if torch.cuda.is_current_stream_capturing():
            # The first run after a change of shape does work that a graph cannot capture.
            if context is None or context.count != count:
                raise RuntimeError(f"a step of {count} tokens must run once just before it is captured")
            engine.captured[count] = engine.reshapable.pop(profile)
            return context
        if context is None:
            context = engine.reshapable[profile] = self._new_context(engine, piece, profile, stream)
        if context.count != count:
            context.count = 0  # Until every input has the new shape.
            for name in piece.inputs:
                shape = (count, *self._buffers[name].shape[1:])
                self._library.check(context.handle.set_input_shape(name, shape), f"give {piece.file} {count} tokens")
            context.count = count
        return context

    def _new_context(self, engine: _Engine, piece: Subgraph, profile: int, stream: int) -> _Context:
        check, strategy = self._library.check, self._library.api.ExecutionContextAllocationStrategy.USER_MANAGED
        handle = check(engine.handle.create_execution_context(strategy), f"make a context for {piece.file}")
        check(handle.set_optimization_profile_async(profile, stream), f"choose a profile of {piece.file}")
        handle.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        for name in (*piece.inputs, *piece.outputs):
            check(handle.set_tensor_address(name, self._buffers[name].data_ptr()), f"bind {name} of {piece.file}")
        return _Context(handle)
