"""Static input buffers: a batch at fixed device addresses, where a CUDA graph reads it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from mtnlg.config import ModelConfig
from mtnlg.model.attention import AttentionSpec
from mtnlg.model.kv_cache import KV_BLOCK_SIZE, LayerPlace, blocks_for
from mtnlg.parallel.layout import HeadShard
from mtnlg.utils.transfers import upload
from mtnlg_serve.backends.base import BackendOptions, ForwardBatch
from mtnlg_serve.backends.cuda.block_tables import DeviceBlockTables
from mtnlg_serve.backends.cuda.kernels.attention import Tiles, attend
from mtnlg_serve.backends.cuda.kernels.rope_and_cache import write_cache
from mtnlg_serve.backends.cuda.tiling import BatchShape, Tiler, spread

_COLUMNS = 10  # And one of slots for each group of the KV cache.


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


class InputBuffers:
    def __init__(self, config: ModelConfig, heads: HeadShard, options: BackendOptions, device: torch.device) -> None:
        step_tokens, groups = options.step_tokens, options.cache_layout.groups
        self._config, self._capacity, self._tiler = config, step_tokens, Tiler(config.context, heads, step_tokens)
        sequences = min(options.max_sequences or step_tokens, step_tokens)
        self._tables = DeviceBlockTables(groups, sequences, blocks_for(config.context), device)
        self._data = Columns(_COLUMNS + groups, self._tiler.capacity, device)
        columns, self.slots = self._data.columns.split([_COLUMNS, groups])
        self.tokens, self.positions, self.sequence_lengths, self.rows, self._pending, *self._tile_columns = columns
        self.buckets = self._tiler.buckets

    def write(self, batch: ForwardBatch) -> BatchShape:
        """Queue the copy of the batch to the device, padded to a bucket if one holds it."""
        count = len(batch.tokens)
        starts_given, lengths_given, tables, known = zip(*batch.seqs, strict=True) if batch.seqs else ((),) * 4
        starts, lengths, wholes = (np.fromiter(x, np.int64, len(x)) for x in (starts_given, lengths_given, known))
        ends, (seq_of_token, offsets) = starts + lengths, spread(lengths)
        if ends.max(initial=0) > self._config.context:
            raise ValueError(f"A sequence ends at {ends.max()}, beyond the model's context.")
        if count != len(offsets) or count > self._capacity:
            raise ValueError(f"A step has {count} tokens, sequences of {len(offsets)}, room for {self._capacity}.")
        shape, plan = self._tiler.plan(starts, lengths, len(batch.logits_indices))

        table_starts = self._tables.update(tables, -(-ends // KV_BLOCK_SIZE))
        positions = starts[seq_of_token] + offsets
        # An empty batch clears the buffers for every shape.
        length = max(shape.tokens, shape.tiles) if count else self._data.capacity
        slots = np.full((len(self.slots), length), -1)
        blocks = self._tables.on_host[:, table_starts[seq_of_token] + positions // KV_BLOCK_SIZE]
        slots[:, :count] = blocks.astype(np.int64) * KV_BLOCK_SIZE + positions % KV_BLOCK_SIZE
        places = batch.pending_tokens.places if batch.pending_tokens else ()
        tokens = batch.tokens, positions, np.where(wholes, wholes, ends)[seq_of_token], batch.logits_indices, places
        tiles = plan.query_starts, plan.lengths, table_starts[plan.seqs], plan.split_numbers, plan.split_counts
        self._data.write((*tokens, *tiles, *slots), length)
        if batch.pending_tokens:
            # Sampling from non-finite logits gives -1. The engine drops that sequence, but a step late.
            sampled = upload(batch.pending_tokens.tokens, self.tokens.device).clamp(0, self._config.vocab - 1)
            self.tokens.index_copy_(0, self._pending[: len(places)], sampled)
        return shape

    def tiles(self, shape: BatchShape, group: int) -> Tiles:
        query_starts, lengths, table_starts, numbers, counts = (column[: shape.tiles] for column in self._tile_columns)
        blocks, rows = self._tables.on_device[group], shape.tile_rows
        return Tiles(query_starts, lengths, table_starts, blocks, rows, None, numbers, counts, shape.split_tiles)


class BufferedBatch:
    """A `Batch` over the input buffers. `cache` is [depth, 2, blocks, kv_heads, KV_BLOCK_SIZE, head_size]."""

    def __init__(
        self, buffers: InputBuffers, shape: BatchShape, cache: torch.Tensor, places: Mapping[int, LayerPlace]
    ) -> None:
        self.positions = buffers.positions[: shape.tokens]
        self.sequence_lengths = buffers.sequence_lengths[: shape.tokens]
        self.slots, self._cache, self._places = buffers.slots[:, : shape.tokens].unbind(), cache, places
        self._tiles = [buffers.tiles(shape, group) for group in range(len(self.slots))]

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
        group, depth = self._places[spec.layer]
        keys, values = self._cache[depth]
        write_cache(key, value, keys, values, self.slots[group])
        return attend(spec, query, keys, values, self.positions, self._tiles[group])
