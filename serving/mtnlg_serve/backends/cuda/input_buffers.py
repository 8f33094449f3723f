"""Static input buffers: a batch at fixed device addresses, where a CUDA graph reads it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton

from mtnlg.config import ModelConfig
from mtnlg.model.attention import AttentionSpec
from mtnlg.model.kv_cache import KV_BLOCK_SIZE, LayerPlace, blocks_for
from mtnlg.parallel.layout import HeadShard
from mtnlg_serve.backends.base import BackendOptions, ForwardBatch
from mtnlg_serve.backends.cuda.block_tables import DeviceBlockTables
from mtnlg_serve.backends.cuda.device import upload
from mtnlg_serve.backends.cuda.kernels.attention import Tiles, attend
from mtnlg_serve.backends.cuda.kernels.rope_and_cache import write_cache

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # Tokens. Above these, launches cost little.
_BUSY_PROGRAMS = 256  # About two for each multiprocessor of an A100 or an H100.
_MAX_SPLITS = 16
_MIN_SPLIT_KEYS = 128
_COLUMNS = 8  # And one of slots for each group of the KV cache.


class BatchShape(NamedTuple):
    """A batch's padded sizes. They fix the kernel launches, and so are the key of a CUDA graph."""

    tokens: int
    rows: int
    tiles: int
    tile_rows: int
    splits: int


class Columns:
    """int64 columns of one element per token. One host-to-device copy fills them all."""

    def __init__(self, count: int, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.columns = torch.zeros(count, capacity, dtype=torch.int64, device=device)

    def write(self, columns: Sequence[Sequence[int] | np.ndarray], length: int | None = None) -> None:
        """Queue the copy. Zeros fill each column up to `length`, or else to its end."""
        numbers = np.zeros((len(columns), length or self.capacity), np.int64)
        for row, column in zip(numbers, columns, strict=True):
            row[: len(column)] = column
        self.columns[:, : numbers.shape[1]].copy_(upload(torch.from_numpy(numbers), self.columns.device))


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Given how many parts each sequence has: each part's sequence, and its number within that."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


class InputBuffers:
    def __init__(self, config: ModelConfig, heads: HeadShard, options: BackendOptions, device: torch.device) -> None:
        step_tokens, groups = options.step_tokens, options.cache_layout.groups
        self._config, self._heads, self._capacity = config, heads, step_tokens
        self._gqa_group = len(heads.query) // len(heads.kv)
        sequences = min(options.max_sequences or step_tokens, step_tokens)
        self._tables = DeviceBlockTables(groups, sequences, blocks_for(config.context), device)
        self._data = Columns(_COLUMNS + groups, step_tokens, device)
        columns, self.slots = self._data.columns.split([_COLUMNS, groups])
        self.tokens, self.positions, self.sequence_lengths, self.rows, self._pending, *self._tile_columns = columns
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
        starts_given, lengths_given, tables, known = zip(*batch.seqs, strict=True) if batch.seqs else ((),) * 4
        starts, lengths, wholes = (np.fromiter(x, np.int64, len(x)) for x in (starts_given, lengths_given, known))
        ends, (seq_of_token, offsets) = starts + lengths, _spread(lengths)
        if ends.max(initial=0) > self._config.context:
            raise ValueError(f"A sequence ends at {ends.max()}, beyond the model's context.")
        if count != len(offsets) or count > self._capacity:
            raise ValueError(f"A step has {count} tokens, sequences of {len(offsets)}, room for {self._capacity}.")
        bucket = next((bucket for bucket in self.buckets if count <= bucket.tokens), None)
        tile_rows = bucket.tile_rows if bucket else self._tile_rows(64)
        tile_tokens = tile_rows // self._gqa_group
        seq_of_tile, tile_numbers = _spread(-(-lengths // tile_tokens))
        shape = bucket or BatchShape(count, max(1, len(batch.logits_indices)), len(seq_of_tile), tile_rows, 1)

        table_starts = self._tables.update(tables, -(-ends // KV_BLOCK_SIZE))
        positions, tile_offsets = starts[seq_of_token] + offsets, tile_numbers * tile_tokens
        length = shape.tokens if count else self._capacity  # An empty batch clears the buffers for every shape.
        slots = np.full((len(self.slots), length), -1)
        blocks = self._tables.on_host[:, table_starts[seq_of_token] + positions // KV_BLOCK_SIZE]
        slots[:, :count] = blocks.astype(np.int64) * KV_BLOCK_SIZE + positions % KV_BLOCK_SIZE
        places = batch.pending_tokens.places if batch.pending_tokens else ()
        tokens = batch.tokens, positions, np.where(wholes, wholes, ends)[seq_of_token], batch.logits_indices, places
        tiles = (
            (lengths.cumsum() - lengths)[seq_of_tile] + tile_offsets,
            np.minimum(lengths[seq_of_tile] - tile_offsets, tile_tokens),
            table_starts[seq_of_tile],
        )
        self._data.write((*tokens, *tiles, *slots), length)
        if batch.pending_tokens:
            # Sampling from non-finite logits gives -1. The engine drops that sequence, but a step late.
            sampled = upload(batch.pending_tokens.tokens, self.tokens.device).clamp(0, self._config.vocab - 1)
            self.tokens.index_copy_(0, self._pending[: len(places)], sampled)
        return shape

    def tiles(self, shape: BatchShape, group: int) -> Tiles:
        query_starts, lengths, table_starts = (column[: shape.tiles] for column in self._tile_columns)
        return Tiles(query_starts, lengths, table_starts, self._tables.on_device[group], shape.tile_rows, shape.splits)


class BufferedBatch:
    """A `Batch` over the input buffers. `cache` is [depth, 2, blocks, kv_heads, KV_BLOCK_SIZE, head_size]."""

    def __init__(
        self, buffers: InputBuffers, shape: BatchShape, cache: torch.Tensor, places: Mapping[int, LayerPlace]
    ) -> None:
        self.positions = buffers.positions[: shape.tokens]
        self.sequence_lengths = buffers.sequence_lengths[: shape.tokens]
        self._slots, self._cache, self._places = buffers.slots[:, : shape.tokens].unbind(), cache, places
        self._tiles = [buffers.tiles(shape, group) for group in range(len(self._slots))]

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
        group, depth = self._places[spec.layer]
        keys, values = self._cache[depth]
        write_cache(key, value, keys, values, self._slots[group])
        return attend(spec, query, keys, values, self.positions, self._tiles[group])
