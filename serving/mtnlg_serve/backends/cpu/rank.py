"""What a decoder and an encoder share: one tensor rank's part of a pipeline stage, lowered onto the C kernels."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable

import torch

from mtnlg.errors import MtnlgError
from mtnlg.loader import ModelSource
from mtnlg.model.attention import AttentionSpec
from mtnlg.model.linear import ModelContext
from mtnlg.model.support import CPU, require_support
from mtnlg.model.transformer import Model
from mtnlg.parallel.groups import SingleRankGroup, TensorGroup
from mtnlg.parallel.layout import stage_of
from mtnlg_serve.backends.base import BackendOptions, RankInfo
from mtnlg_serve.backends.cpu import library
from mtnlg_serve.backends.cpu.cache import Cache
from mtnlg_serve.backends.cpu.lowering import Formats, Lowering
from mtnlg_serve.backends.cpu.memory import Arena, return_freed_memory
from mtnlg_serve.backends.cpu.native import shared_kernels
from mtnlg_serve.backends.cpu.shm_all_reduce import SharedMemoryGroup
from mtnlg_serve.backends.cpu.structs import RUN_BYTES, Format, StepState


class CpuRank:
    def __init__(self, source: ModelSource, options: BackendOptions, link: RankInfo) -> None:
        require_support(source.config, CPU)
        if options.dtype == "fp16":
            raise MtnlgError("The cpu back end has no fp16. Use --dtype bf16, or --backend torch.")
        variant = library.choose_variant(options.kernels)
        if not variant or not (path := library.library_path(variant)):
            raise MtnlgError(
                "The CPU kernels were not built. Install gcc and then mtnlg again, or use --backend torch."
            )
        config, precision, tokens = source.config, options.quantize or options.dtype, options.step_tokens
        kernels = self._kernels = shared_kernels(path, options.threads, options.cores, link.rank)
        self.group: TensorGroup = SingleRankGroup()
        if link.size > 1:
            self.group = SharedMemoryGroup(kernels, link, tokens, config.hidden)
        model = Model(ModelContext(config, self.group, device="meta"), stage_of(config, link.stages, link.stage))
        formats = Formats(Format[options.dtype.upper()], Format[precision.upper()])
        spec = AttentionSpec.of(config, model.stage.layers.start, link.size, link.rank)
        self._stage = model.stage
        self._cache = (
            None if config.is_encoder else Cache(spec, model.stage.layers, options.num_blocks, formats.floating)
        )
        self._lowered = Lowering(model, source.weights(), formats, kernels, self._cache, tokens)
        self._memory = Arena(huge_pages=False)
        self._step = StepState(
            positions=self._memory.bytes(4 * tokens).data_ptr(),
            runs=self._memory.bytes(RUN_BYTES * tokens).data_ptr(),
            max_tokens=tokens,
            context=config.context,
            vocabulary=config.vocab,
            segment_count=config.segments,
            num_blocks=options.num_blocks,
        )
        return_freed_memory()
        self.description = f"cpu ({variant}), {precision}, {options.threads} thread{'s' * (options.threads > 1)}"

    def _run_plan(self, reader: Callable[..., bytes | None], numbers: list[int], hidden: torch.Tensor | None) -> None:
        """`reader` is the function of kernels/step.c that understands `numbers`."""
        plan, state = array("i", numbers), ctypes.addressof(self._step)
        if fault := reader(state, *plan.buffer_info()):
            raise ValueError(f"The step cannot run: {fault.decode()}.")
        if hidden is not None:
            self._lowered.input.numpy()[: len(hidden)] = hidden.numpy()  # torch would wake its own threads for this.
        self._lowered.program.run(state)
