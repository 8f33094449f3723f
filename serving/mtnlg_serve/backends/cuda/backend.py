"""One tensor rank's share of one stage, on a GPU. A step only queues work."""

from __future__ import annotations

import gc
from functools import partial

import torch

from mtnlg.errors import MtnlgError
from mtnlg.layout import heads_of, share, stage_of
from mtnlg.parallel import Parts
from mtnlg.source import ModelSource
from mtnlg_serve.backends.base import PAGE_SIZE, BackendOptions, Cut, Draw, NetworkLoader, RankLink, Span, Step
from mtnlg_serve.backends.cuda.device import Gpu, Interpreter, Replay, upload
from mtnlg_serve.backends.cuda.kernels.common import INTERPRETED
from mtnlg_serve.backends.cuda.logits import CudaLogits
from mtnlg_serve.backends.cuda.network import load_model
from mtnlg_serve.backends.cuda.plan import Plan, PlannedBatch, Shape
from mtnlg_serve.backends.groups import join_tensor_ranks
from mtnlg_serve.backends.reference.rank import DTYPES


class CudaBackend:
    def __init__(
        self, source: ModelSource, options: BackendOptions, link: RankLink, load_network: NetworkLoader | None = None
    ) -> None:
        torch.set_num_threads(options.threads)
        self._processor = Interpreter() if INTERPRETED else Gpu(link.local_rank)
        self._processor.use()
        config, dtype, self.device = source.config, DTYPES[options.dtype], self._processor.device
        self.group, self.device_group = join_tensor_ranks(link, self.device)
        self.ids = share(config.vocab, link.size, link.rank)
        self._stage = stage = stage_of(config, link.stages, link.stage)
        precision = f"{options.quantize} weights, {options.dtype}" if options.quantize else options.dtype
        self.description = f"cuda ({self._processor.name}), {precision}"
        heads, tokens = heads_of(config, link.size, link.rank), options.step_tokens
        zeros = partial(torch.zeros, dtype=dtype, device=self.device)
        load_network = load_network or partial(load_model, source.weights(), options.quantize)
        try:
            self._network = load_network(Parts(config, self.device_group, dtype=dtype, device=self.device), stage)
            shape = (len(stage.blocks), 2, options.pages, len(heads.kv), PAGE_SIZE, config.head_size)
            self._cache = torch.empty(shape, dtype=dtype, device=self.device)
            self._plan = Plan(config, heads, tokens, self.device)
            self._inputs = self._plan.tokens if stage.first else zeros(tokens, config.hidden)
            self._outputs = (
                zeros(tokens, len(self.ids), dtype=torch.float32) if stage.last else zeros(tokens, config.hidden)
            )
            self._warm_up(1 if INTERPRETED else tokens)
            self._graphs = self._capture()
        except torch.OutOfMemoryError:
            raise MtnlgError(
                f"GPU {link.local_rank} ran out of memory while loading, with a cache of {options.pages * PAGE_SIZE:,} "
                "tokens. Use a smaller --cache-tokens or --step-tokens, or more GPUs."
            ) from None

    def _warm_up(self, tokens: int) -> None:
        """The largest step: a lack of memory shows now, and no request waits for its kernels to compile."""
        self._run(self._plan.write(Step([0] * tokens, [Span(0, 1, [0])] * tokens, range(tokens))))
        if self._stage.last:
            logits = CudaLogits(self._outputs, self.ids)
            logits.best([Draw(0, 1.0, 0, 0.0)])
            logits.mass([Cut(0, 1.0, 0.0)])

    def _capture(self) -> dict[Shape, Replay]:
        self._plan.write(Step([], [], []))
        gc.collect()  # Freeing another model's graphs would spoil a capture.
        # The largest first, so that the others fit in its memory.
        return {shape: self._processor.capture(partial(self._run, shape)) for shape in reversed(self._plan.buckets)}

    def forward(self, step: Step, hidden: torch.Tensor | None = None) -> CudaLogits:
        self._queue(step, hidden)
        return CudaLogits(self._outputs[: len(step.rows)], self.ids)

    def hidden_states(self, step: Step, hidden: torch.Tensor | None = None) -> torch.Tensor:
        self._queue(step, hidden)
        return self._outputs[: len(step.tokens)]

    def copy_page(self, source: int, target: int) -> None:
        self._processor.use()
        self._cache[:, :, target] = self._cache[:, :, source].clone()

    def _queue(self, step: Step, hidden: torch.Tensor | None) -> None:
        self._processor.use()
        shape = self._plan.write(step)
        if hidden is not None:
            self._inputs[: len(hidden)].copy_(upload(hidden, self.device))
        if replay := self._graphs.get(shape):
            replay()
        else:
            self._run(shape)

    @torch.no_grad()
    def _run(self, shape: Shape) -> None:
        batch = PlannedBatch(self._plan, shape, self._cache, self._stage.blocks.start)
        outputs = self._network(self._inputs[: shape.tokens], batch, self._plan.rows[: shape.rows])
        self._outputs[: len(outputs)].copy_(outputs)
