"""Static input buffers: a batch at fixed device addresses, where a CUDA graph reads it."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton

from mtnlg.config import ModelConfig
from mtnlg.model.attention import AttentionSpec
from mtnlg.parallel.layout import HeadShard
from mtnlg_serve.backends.base import KV_BLOCK_SIZE, ForwardBatch
from mtnlg_serve.backends.cuda.device import upload
from mtnlg_serve.backends.cuda.kernels.attention import Tiles, attend
from mtnlg_serve.backends.cuda.kernels.rope_and_cache import write_cache

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # Tokens. Above these, launches cost little.
_BUSY_PROGRAMS = 256  # About two for each multiprocessor of an A100 or an H100.
_MAX_SPLITS = 16
_MIN_SPLIT_KEYS = 128
_COLUMNS = 8


class BatchShape(NamedTuple):
    """A batch's padded sizes. They fix the kernel launches, and so are the key of a CUDA graph."""

    tokens: int
    rows: int
    tiles: int
    tile_rows: int
    splits: int


class Columns:
    """int64 columns of one element per token, and a tail. One host-to-device copy fills them all."""

    def __init__(self, count: int, capacity: int, device: torch.device, tail: int = 0) -> None:
        self.capacity = capacity
        self._data = torch.zeros(count * capacity + tail, dtype=torch.int64, device=device)
        self.columns = self._data[: count * capacity].view(count, capacity)
        self.tail = self._data[count * capacity :]

    def write(self, columns: Sequence[Sequence[int]], tail: Sequence[int] = ()) -> None:
        """Queue the copy. Zeros fill what is left of each column."""
        numbers = array("q")
        for column in columns:
            numbers.extend(column)
            numbers.extend(array("q", [0]) * (self.capacity - len(column)))
        numbers.extend(tail)
        self._data[: len(numbers)].copy_(upload(torch.frombuffer(numbers, dtype=torch.int64), self._data.device))


class InputBuffers:
    def __init__(self, config: ModelConfig, heads: HeadShard, step_tokens: int, device: torch.device) -> None:
        self._config, self._heads, self._capacity = config, heads, step_tokens
        self._gqa_group = len(heads.query) // len(heads.kv)
        max_blocks = step_tokens * triton.cdiv(config.context, KV_BLOCK_SIZE)
        self._data = Columns(_COLUMNS, step_tokens, device, max_blocks)
        self.tokens, self.positions, self.slots, self.rows, self._pending, *self._tile_columns = self._data.columns
        self.buckets = [self._bucket(tokens) for tokens in sorted({min(size, step_tokens) for size in BUCKETS})]

    def _tile_rows(self, least: int) -> int:
        return max(least, triton.next_power_of_2(self._gqa_group))

    def _bucket(self, tokens: int) -> BatchShape:
        """Allows one sequence per token. Few tokens would leave most of a GPU idle, so they use split-KV attention."""
        idle = _BUSY_PROGRAMS // (tokens * len(self._heads.kv))
        splits = max(1, min(idle, _MAX_SPLITS, self._config.context // _MIN_SPLIT_KEYS))
        return BatchShape(tokens, tokens, tokens, self._tile_rows(16), 1 << splits.bit_length() - 1)

    def write(self, batch: ForwardBatch) -> BatchShape:
        """Queue the copy of the batch to the device, padded to a bucket if one holds it."""
        count = len(batch.tokens)
        bucket = next((bucket for bucket in self.buckets if count <= bucket.tokens), None)
        tile_rows = bucket.tile_rows if bucket else self._tile_rows(64)
        tile_tokens = tile_rows // self._gqa_group
        positions, slots, query_starts, lengths, table_starts, blocks = (array("q") for _ in range(6))
        for start, length, block_table in batch.seqs:
            for offset in range(0, length, tile_tokens):
                query_starts.append(len(positions) + offset)
                lengths.append(min(tile_tokens, length - offset))
                table_starts.append(len(blocks))
            new = range(start, start + length)
            if new.stop > self._config.context:
                raise ValueError(f"A sequence ends at {new.stop}, beyond the model's context.")
            positions.extend(new)
            slots.extend([block_table[at // KV_BLOCK_SIZE] * KV_BLOCK_SIZE + at % KV_BLOCK_SIZE for at in new])
            blocks.extend(block_table[: (new.stop - 1) // KV_BLOCK_SIZE + 1])
        if count != len(positions) or count > self._capacity:
            raise ValueError(f"A step has {count} tokens, sequences of {len(positions)}, room for {self._capacity}.")

        places = batch.pending_tokens.places if batch.pending_tokens else ()
        slots.extend(array("q", [-1]) * (self._capacity - count))
        self._data.write(
            (batch.tokens, positions, slots, batch.logits_indices, places, query_starts, lengths, table_starts), blocks
        )
        if batch.pending_tokens:
            # Sampling from non-finite logits gives -1. The engine drops that sequence, but a step late.
            sampled = upload(batch.pending_tokens.tokens, self.tokens.device).clamp(0, self._config.vocab - 1)
            self.tokens.index_copy_(0, self._pending[: len(places)], sampled)
        return bucket or BatchShape(count, max(1, len(batch.logits_indices)), len(query_starts), tile_rows, 1)

    def tiles(self, shape: BatchShape) -> Tiles:
        query_starts, lengths, table_starts = (column[: shape.tiles] for column in self._tile_columns)
        return Tiles(query_starts, lengths, table_starts, self._data.tail, shape.tile_rows, shape.splits)


class BufferedBatch:
    """A `Batch` over the input buffers. `cache` is [layers, 2, blocks, kv_heads, KV_BLOCK_SIZE, head_size]."""

    def __init__(self, buffers: InputBuffers, shape: BatchShape, cache: torch.Tensor, first_layer: int) -> None:
        self.positions, self._slots = buffers.positions[: shape.tokens], buffers.slots[: shape.tokens]
        self._tiles, self._cache, self._first_layer = buffers.tiles(shape), cache, first_layer

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
        keys, values = self._cache[spec.layer - self._first_layer]
        write_cache(key, value, keys, values, self._slots)
        return attend(spec, query, keys, values, self.positions, self._tiles)
