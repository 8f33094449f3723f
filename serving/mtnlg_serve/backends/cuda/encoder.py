"""An encoder on a GPU. Texts are packed, so only the batch as a whole is padded, to a CUDA graph's size."""

from __future__ import annotations

from array import array

import torch

from mtnlg.config import ModelConfig
from mtnlg.model.attention import AttentionSpec
from mtnlg_serve.backends.base import BackendOptions, EncoderForwardBatch
from mtnlg_serve.backends.cuda.input_buffers import Columns
from mtnlg_serve.backends.cuda.kernels.attention import Tiles, attend
from mtnlg_serve.backends.cuda.rank import CudaRank
from mtnlg_serve.backends.cuda.tiling import BatchShape

BUCKETS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)  # Tokens. An encoder's layers are too small to hide launches.
_FEW_TOKENS = 128  # These would leave most of a GPU idle in large tiles.
_COLUMNS = 8


class EncoderInputBuffers:
    """An encoder's batch at fixed device addresses, where a CUDA graph reads it."""

    def __init__(self, context: int, step_tokens: int, device: torch.device) -> None:
        self._context, self._data = context, Columns(_COLUMNS, step_tokens, device)
        self.tokens, self.segments, self.positions, self.rows, *self._tile_columns = self._data.columns
        sizes = sorted({min(size, step_tokens) for size in BUCKETS})
        # In the worst case each token is a text, and so a tile, of its own.
        self.buckets = [BatchShape(size, size, size, 16 if size <= _FEW_TOKENS else 64) for size in sizes]

    def write(self, batch: EncoderForwardBatch) -> BatchShape:
        """Queue the copy of the batch to the device, padded to a bucket if one holds it."""
        count, total, capacity = len(batch.tokens), sum(batch.lengths), self._data.capacity
        if not count == total == len(batch.segments) or count > capacity:
            raise ValueError(f"A batch has {count} tokens, texts of {total}, and room for {capacity}.")
        if (longest := max(batch.lengths, default=0)) > self._context:
            raise ValueError(f"A text has {longest} tokens, beyond the model's context.")
        bucket = next((bucket for bucket in self.buckets if count <= bucket.tokens), None)
        tile_rows = bucket.tile_rows if bucket else 64
        positions, query_starts, lengths, seq_starts, seq_lengths = (array("q") for _ in range(5))
        for length in batch.lengths:
            for offset in range(0, length, tile_rows):
                query_starts.append(len(positions) + offset)
                lengths.append(min(tile_rows, length - offset))
                seq_starts.append(len(positions))
                seq_lengths.append(length)
            positions.extend(range(length))
        tiles = query_starts, lengths, seq_starts, seq_lengths
        self._data.write((batch.tokens, batch.segments, positions, batch.output_indices, *tiles))
        return bucket or BatchShape(count, len(batch.output_indices), len(query_starts), tile_rows)

    def tiles(self, shape: BatchShape) -> Tiles:
        query_starts, lengths, seq_starts, seq_lengths = (column[: shape.tiles] for column in self._tile_columns)
        return Tiles(query_starts, lengths, seq_starts, None, shape.tile_rows, seq_lengths)


class BufferedEncoderBatch:
    """A `SegmentedBatch` over whatever the input buffers hold."""

    def __init__(self, buffers: EncoderInputBuffers, shape: BatchShape) -> None:
        self.positions, self.segments = buffers.positions[: shape.tokens], buffers.segments[: shape.tokens]
        self._tiles = buffers.tiles(shape)

    def attend(
        self,
        spec: AttentionSpec,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if not query.stride() == key.stride() == value.stride() or query.stride(2) != 1:  # The kernel shares strides.
            query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        return attend(spec, query, key, value, self.positions, self._tiles, bias)


class CudaEncoder(CudaRank):
    def _allocate(self, config: ModelConfig, options: BackendOptions) -> tuple[EncoderInputBuffers, int]:
        self._buffers = EncoderInputBuffers(config.context, options.step_tokens, self.device)
        return self._buffers, config.hidden

    def _warm_up(self, tokens: int) -> None:
        self._run(self._buffers.write(EncoderForwardBatch([0] * tokens, [0] * tokens, [1] * tokens, range(tokens))))
        self._buffers.write(EncoderForwardBatch([], [], [], []))

    def _batch(self, shape: BatchShape) -> BufferedEncoderBatch:
        return BufferedEncoderBatch(self._buffers, shape)

    def read(self, batch: EncoderForwardBatch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        outputs = self._queue(lambda: self._buffers.write(batch), hidden)
        return outputs[: len(batch.output_indices if self._stage.last else batch.tokens)]
