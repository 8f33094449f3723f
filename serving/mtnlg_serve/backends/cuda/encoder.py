"""An encoder on a GPU. Texts lie end to end, so only a reading as a whole is padded, to the size of a CUDA graph."""

from __future__ import annotations

from array import array

import torch

from mtnlg.config import ModelConfig
from mtnlg.model.attention import AttentionSpec
from mtnlg_serve.backends.base import BackendOptions, EncoderForwardBatch
from mtnlg_serve.backends.cuda.input_buffers import Columns, Shape
from mtnlg_serve.backends.cuda.kernels.attention import Tiles, attend
from mtnlg_serve.backends.cuda.rank import CudaRank

BUCKETS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)  # Tokens. An encoder's layers are too small to hide launches.
_FEW_TOKENS = 128  # These would leave most of a GPU idle in large tiles.
_COLUMNS = 8


class ReadingPlan:
    """A reading as numbers at fixed addresses on the device."""

    def __init__(self, context: int, step_tokens: int, device: torch.device) -> None:
        self._context, self._numbers = context, Columns(_COLUMNS, step_tokens, device)
        self.tokens, self.segments, self.positions, self.rows, *self._tile_columns = self._numbers.columns
        sizes = sorted({min(size, step_tokens) for size in BUCKETS})
        # Room for a text to each token.
        self.buckets = [Shape(size, size, size, 16 if size <= _FEW_TOKENS else 64, 1) for size in sizes]

    def write(self, reading: EncoderForwardBatch) -> Shape:
        """Queue the reading's numbers, padded to a bucket if one holds them."""
        count, total, room = len(reading.tokens), sum(reading.lengths), self._numbers.capacity
        if not count == total == len(reading.segments) or count > room:
            raise ValueError(f"A reading has {count} tokens, texts of {total}, and room for {room}.")
        if (longest := max(reading.lengths, default=0)) > self._context:
            raise ValueError(f"A text has {longest} tokens, beyond the model's context.")
        bucket = next((bucket for bucket in self.buckets if count <= bucket.tokens), None)
        tile_rows = bucket.tile_rows if bucket else 64
        positions, firsts, lengths, starts, ends = (array("q") for _ in range(5))
        for length in reading.lengths:
            for offset in range(0, length, tile_rows):
                firsts.append(len(positions) + offset)
                lengths.append(min(tile_rows, length - offset))
                starts.append(len(positions))
                ends.append(length)
            positions.extend(range(length))
        self._numbers.write(
            (reading.tokens, reading.segments, positions, reading.output_indices, firsts, lengths, starts, ends)
        )
        return bucket or Shape(count, len(reading.output_indices), len(firsts), tile_rows, 1)

    def tiles(self, shape: Shape) -> Tiles:
        firsts, lengths, starts, ends = (column[: shape.tiles] for column in self._tile_columns)
        return Tiles(firsts, lengths, starts, None, shape.tile_rows, shape.splits, ends)


class PlannedReading:
    """A `SegmentedBatch` of whichever reading the plan holds."""

    def __init__(self, plan: ReadingPlan, shape: Shape) -> None:
        self.positions, self.segments = plan.positions[: shape.tokens], plan.segments[: shape.tokens]
        self._tiles = plan.tiles(shape)

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        if not query.stride() == key.stride() == value.stride() or query.stride(2) != 1:  # The kernel takes one set.
            query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        return attend(spec, query, key, value, self.positions, self._tiles)


class CudaEncoder(CudaRank):
    def _allocate(self, config: ModelConfig, options: BackendOptions) -> tuple[ReadingPlan, int]:
        self._plan = ReadingPlan(config.context, options.step_tokens, self.device)
        return self._plan, config.hidden

    def _warm_up(self, tokens: int) -> None:
        self._run(self._plan.write(EncoderForwardBatch([0] * tokens, [0] * tokens, [1] * tokens, range(tokens))))
        self._plan.write(EncoderForwardBatch([], [], [], []))

    def _batch(self, shape: Shape) -> PlannedReading:
        return PlannedReading(self._plan, shape)

    def read(self, reading: EncoderForwardBatch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        self._queue(lambda: self._plan.write(reading), hidden)
        return self._outputs[: len(reading.output_indices if self._stage.last else reading.tokens)]
