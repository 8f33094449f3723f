"""Runs one rank's pieces in order, with attention and all-reduces between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, cast

import torch

from mtnlg.model.attention import AttentionSpec, Batch, LongRopeBatch, SegmentedBatch
from mtnlg.model.linear import ModelContext
from mtnlg.model.relative_bias import read_bias
from mtnlg.model.rope import RopeSpec, rope_cos_sin
from mtnlg.onnx.manifest import INPUTS, POSITIONS, SEGMENTS, Attend, Program, Subgraph, Turns, Value
from mtnlg.onnx.weights import DTYPES
from mtnlg.weights.base import Weights

Buffers = Mapping[str, torch.Tensor]


class Runner(Protocol):
    def run(self, piece: Subgraph, count: int) -> None:
        """Fill the first `count` rows of the piece's output buffers from those of its input buffers."""


class Driver:
    """A `StageModel`. Buffers have fixed addresses and nothing synchronizes, so a CUDA graph can capture a call."""

    def __init__(
        self,
        program: Program,
        model_ctx: ModelContext,
        weights: Weights,
        tokens: int,
        load_runner: Callable[[Buffers], Runner],
    ) -> None:
        bias = read_bias(weights, model_ctx.group.size, model_ctx.group.rank)
        self._bias = () if bias is None else (bias.to(model_ctx.device),)
        self._program, self._model_ctx, self._tokens = program, model_ctx, tokens
        self._buffers = _allocate(program, tokens, model_ctx.device)
        self._runner = load_runner(self._buffers)
        group, layers = model_ctx.group, (step.layer for step in program.steps if isinstance(step, Attend))
        self._specs = {layer: AttentionSpec.of(model_ctx.config, layer, group.size, group.rank) for layer in layers}

    def __call__(self, inputs: torch.Tensor, batch: Batch, rows: torch.Tensor | None = None, /) -> torch.Tensor:
        """The result holds until the next call. Logits and final states are in fp32."""
        for partial in self.run_steps(inputs, batch, rows):
            self._model_ctx.group.all_reduce(partial)
        return self.result

    def run_steps(self, inputs: torch.Tensor, batch: Batch, rows: torch.Tensor | None) -> Iterator[torch.Tensor]:
        """Yields each tensor that the caller must all-reduce in place. Sets `result` when it ends."""
        buffers, count = self._buffers, len(inputs)
        if max(count, 0 if rows is None else len(rows)) > self._tokens:
            raise ValueError(f"a step may have at most {self._tokens} tokens")
        buffers[INPUTS][:count], buffers[POSITIONS][:count] = inputs, batch.positions
        if SEGMENTS in buffers:
            buffers[SEGMENTS][:count] = cast(SegmentedBatch, batch).segments
        for step in self._program.steps:
            if not count:  # No logits were requested, and the KV cache has been written.
                break
            if isinstance(step, Subgraph):
                self._runner.run(step, count)
                continue
            sources = [buffers[name][:count] for name in step.inputs]
            targets = [buffers[name] for name in step.outputs]
            if isinstance(step, Attend):
                targets[0][:count] = batch.attend(self._specs[step.layer], *sources, *self._bias).flatten(1)
            elif isinstance(step, Turns):
                # One table serves many layers, and an engine's fast sine is poor at large angles.
                rope = RopeSpec.of(self._model_ctx.config, step.layer)
                assert rope
                lengths = None if rope.long_above is None else cast(LongRopeBatch, batch).sequence_lengths
                targets[0][:count, 0], targets[1][:count, 0] = rope_cos_sin(rope, sources[0], lengths)
            elif step.kind == "sum":
                yield sources[0]
            else:
                count = count if rows is None else len(rows)
                for source, target in zip(sources, targets, strict=True):
                    target[:count] = source if rows is None else source[rows]
        self.result: torch.Tensor = buffers[self._program.result][:count]


def run_stage(
    drivers: Sequence[Driver], inputs: torch.Tensor, batch: Batch, rows: torch.Tensor | None
) -> list[torch.Tensor]:
    """The results of all of a stage's tensor ranks, interleaved in this thread."""
    for partials in zip(*(driver.run_steps(inputs, batch, rows) for driver in drivers), strict=True):
        total = torch.stack(partials).sum(0)
        for partial in partials:
            partial.copy_(total)
    return [driver.result for driver in drivers]


def _allocate(program: Program, tokens: int, device: torch.device | str) -> Buffers:
    """Reuses a value's buffer after its last read, so that memory does not grow with depth."""
    last_read = {name: index for index, step in enumerate(program.steps) for name in step.inputs}
    free: defaultdict[Value, list[torch.Tensor]] = defaultdict(list)

    def take(name: str) -> torch.Tensor:
        value = program.values[name]
        if free[value]:
            return free[value].pop()
        return torch.zeros(tokens, *value.shape, dtype=DTYPES[value.dtype], device=device)

    buffers = {name: take(name) for name in program.given}
    for index, step in enumerate(program.steps):
        buffers |= {name: take(name) for name in step.outputs}
        for name in step.inputs:
            if last_read[name] == index and name != program.result:
                free[program.values[name]].append(buffers[name])
    return buffers
