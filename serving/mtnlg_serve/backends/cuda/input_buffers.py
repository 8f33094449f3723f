"""A step as numbers at fixed addresses on the device, where a CUDA graph can find them."""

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
_MOST_SPLITS = 16
_LEAST_SPLIT_KEYS = 128
_COLUMNS = 8


class Shape(NamedTuple):
    """All that the host knows of a step while it launches the kernels."""

    tokens: int
    rows: int
    tiles: int
    tile_rows: int
    splits: int


class Columns:
    """int64 columns with room for a number to each token of a step, and a tail. One copy fills them all."""

    def __init__(self, count: int, capacity: int, device: torch.device, tail: int = 0) -> None:
        self.capacity = capacity
        self._numbers = torch.zeros(count * capacity + tail, dtype=torch.int64, device=device)
        self.columns, self.tail = (
            self._numbers[: count * capacity].view(count, capacity),
            self._numbers[count * capacity :],
        )

    def write(self, columns: Sequence[Sequence[int]], tail: Sequence[int] = ()) -> None:
        """Queue the copy. Zeros fill what is left of each column."""
        numbers = array("q")
        for column in columns:
            numbers.extend(column)
            numbers.extend(array("q", [0]) * (self.capacity - len(column)))
        numbers.extend(tail)
        self._numbers[: len(numbers)].copy_(upload(torch.frombuffer(numbers, dtype=torch.int64), self._numbers.device))


class Plan:
    def __init__(self, config: ModelConfig, heads: HeadShard, step_tokens: int, device: torch.device) -> None:
        self._config, self._heads, self._capacity = config, heads, step_tokens
        self._group = len(heads.query) // len(heads.kv)
        most_blocks = step_tokens * triton.cdiv(config.context, KV_BLOCK_SIZE)
        self._numbers = Columns(_COLUMNS, step_tokens, device, most_blocks)
        self.tokens, self.positions, self.slots, self.rows, self._carried, *self._tile_columns = self._numbers.columns
        self.buckets = [self._bucket(tokens) for tokens in sorted({min(size, step_tokens) for size in BUCKETS})]

    def _tile_rows(self, least: int) -> int:
        return max(least, triton.next_power_of_2(self._group))

    def _bucket(self, tokens: int) -> Shape:
        """Room for a span to each token. Few tokens would leave most of a GPU idle, so their context is split."""
        idle = _BUSY_PROGRAMS // (tokens * len(self._heads.kv))
        splits = max(1, min(idle, _MOST_SPLITS, self._config.context // _LEAST_SPLIT_KEYS))
        return Shape(tokens, tokens, tokens, self._tile_rows(16), 1 << splits.bit_length() - 1)

    def write(self, step: ForwardBatch) -> Shape:
        """Queue the step's numbers, padded to a bucket if one holds them."""
        count = len(step.tokens)
        bucket = next((bucket for bucket in self.buckets if count <= bucket.tokens), None)
        tile_rows = bucket.tile_rows if bucket else self._tile_rows(64)
        tile_tokens = tile_rows // self._group
        positions, slots, firsts, lengths, tables, blocks = (array("q") for _ in range(6))
        for start, length, owned in step.seqs:
            for offset in range(0, length, tile_tokens):
                firsts.append(len(positions) + offset)
                lengths.append(min(tile_tokens, length - offset))
                tables.append(len(blocks))
            mine = range(start, start + length)
            if mine.stop > self._config.context:
                raise ValueError(f"A span ends at {mine.stop}, beyond the model's context.")
            positions.extend(mine)
            slots.extend(
                [owned[position // KV_BLOCK_SIZE] * KV_BLOCK_SIZE + position % KV_BLOCK_SIZE for position in mine]
            )
            blocks.extend(owned[: (mine.stop - 1) // KV_BLOCK_SIZE + 1])
        if count != len(positions) or count > self._capacity:
            raise ValueError(f"A step has {count} tokens, spans of {len(positions)}, and room for {self._capacity}.")

        places = step.pending_tokens.places if step.pending_tokens else ()
        slots.extend(array("q", [-1]) * (self._capacity - count))
        self._numbers.write(
            (step.tokens, positions, slots, step.logits_indices, places, firsts, lengths, tables), blocks
        )
        if step.pending_tokens:
            # A draw from logits that are not finite gives -1. The engine drops that sequence, but a step late.
            drawn = upload(step.pending_tokens.tokens, self.tokens.device).clamp(0, self._config.vocab - 1)
            self.tokens.index_copy_(0, self._carried[: len(places)], drawn)
        return bucket or Shape(count, max(1, len(step.logits_indices)), len(firsts), tile_rows, 1)

    def tiles(self, shape: Shape) -> Tiles:
        firsts, lengths, tables = (column[: shape.tiles] for column in self._tile_columns)
        return Tiles(firsts, lengths, tables, self._numbers.tail, shape.tile_rows, shape.splits)


class PlannedBatch:
    """Whichever step the plan holds. `cache` is [layers, 2, pages, kv_heads, PAGE_SIZE, head_size]."""

    def __init__(self, plan: Plan, shape: Shape, cache: torch.Tensor, first_layer: int) -> None:
        self.positions, self._slots = plan.positions[: shape.tokens], plan.slots[: shape.tokens]
        self._tiles, self._cache, self._first_layer = plan.tiles(shape), cache, first_layer

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
        keys, values = self._cache[spec.layer - self._first_layer]
        write_cache(key, value, keys, values, self._slots)
        return attend(spec, query, keys, values, self.positions, self._tiles)
