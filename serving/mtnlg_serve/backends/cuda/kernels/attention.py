"""Variable-length flash attention: causal over a paged KV cache, or bidirectional within the batch.

A program takes one tile and one KV head, with its GQA group of query heads. A tile is a few consecutive tokens of one
sequence, and their context or one split of it (split-KV). Cached keys and values are
[blocks, kv_heads, KV_BLOCK_SIZE, head_size]. Uncached ones are laid out as the query is.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import target_info

from mtnlg.model.attention import AttentionSpec, slope_tensor
from mtnlg.native.triton_common import INTERPRETED, LOG2_E, dot, head_parts, window_size
from mtnlg_serve.backends.base import KV_BLOCK_SIZE

MAX_SPLITS = 64
_KV_BLOCK = tl.constexpr(KV_BLOCK_SIZE)
_FP32_DEPTH = tl.constexpr(64 if INTERPRETED else 16)  # The interpreter has no registers, and slow loops.


class Tiles(NamedTuple):
    """int64 tensors with an element for each tile, but for `blocks`."""

    query_starts: torch.Tensor  # The index of its first token in the step.
    lengths: torch.Tensor  # 0 for padding.
    table_starts: torch.Tensor  # Where its block table starts in `blocks`. With no cache: its sequence's first token.
    blocks: torch.Tensor | None
    rows: int  # A power of two from 16, and at least any tile's length times the query heads of a KV head.
    seq_lengths: torch.Tensor | None = None  # With no cache: its sequence's length.
    split_numbers: torch.Tensor | None = None  # With a cache. The splits of one context are consecutive tiles.
    split_counts: torch.Tensor | None = None
    num_split: int = 0  # Only so many tiles, the first ones, may be splits.


def attend(
    spec: AttentionSpec,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    positions: torch.Tensor,
    tiles: Tiles,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """[tokens, heads, head_size]. Tokens in no tile are left unwritten.

    `bias` is fp32 [heads, 2 * context - 1]: what a score gains, by the query's position less the key's.
    """
    size, group, output = spec.head_size, spec.heads // spec.kv_heads, query.new_empty(query.shape)
    parts = query.new_empty(tiles.num_split, spec.kv_heads, tiles.rows, size, dtype=torch.float32)
    lse = parts.new_empty(parts.shape[:3])
    main, rest = head_parts(size)
    window = window_size(spec.window)
    slopes = slope_tensor(spec.alibi_slopes, query.device) if spec.alibi_slopes else None
    _attend[(len(tiles.query_starts) * spec.kv_heads,)](
        query, keys, values, output, parts, lse, positions, tiles.query_starts, tiles.lengths, tiles.table_starts,
        tiles.blocks, tiles.seq_lengths, tiles.split_numbers, tiles.split_counts, slopes, bias,
        *query.stride()[:2], spec.scale * LOG2_E.value, window, 0 if bias is None else bias.shape[1],
        KV_HEADS=spec.kv_heads, GROUP=group, SIZE=size, MAIN=main, REST=rest, ROWS=tiles.rows,
        num_warps=8 if tiles.rows * (main + rest) * query.element_size() > 64 * 320 else 4, num_stages=2,
        maxnreg=255,  # Otherwise ptxas may spill a few, to fit one more program on a multiprocessor.
    )  # fmt: skip
    if tiles.num_split:
        block = triton.next_power_of_2(size)
        _merge[tiles.num_split * spec.kv_heads, tiles.rows // 16](
            parts, lse, output, tiles.query_starts, tiles.lengths, tiles.split_numbers, tiles.split_counts,
            spec.kv_heads, group, size, tiles.rows, block, MAX_SPLITS, num_warps=max(4, block // 32),
        )  # fmt: skip
    return output


@triton.constexpr_function
def _keys_at_a_time(rows: int, width: int, is_fp32: bool, has_bias: bool) -> int:
    """The most that registers can hold. Before Hopper, the operands of a matmul take registers too."""
    if INTERPRETED:
        return 64
    if is_fp32 or width > 256:
        return 16
    is_tight = rows * width > 64 * 64 and not target_info.cuda_capability_geq(9, 0)
    return 32 if width > 128 or has_bias or is_tight else 64


@triton.jit
def _load_features(
    starts: tl.tensor, mask: tl.tensor, first: int, COUNT: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Loads zeros where masked: an unwritten slot may hold a NaN, which a weight of 0 would not hide."""
    features = first + tl.arange(0, COUNT)[None, :]
    return tl.load(starts[:, None] + features, mask[:, None] & (features < SIZE), other=0.0)


@triton.jit
def _store_features(
    starts: tl.tensor, rows: tl.tensor, mask: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr
) -> None:
    features = FIRST + tl.arange(0, rows.shape[1])[None, :]
    tl.store(starts[:, None] + features, rows, mask[:, None] & (features < SIZE))


@triton.jit
def _attend(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, output: tl.tensor, parts: tl.tensor, lse: tl.tensor,
    positions: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor, table_starts: tl.tensor, blocks: tl.tensor,
    seq_lengths: tl.tensor, split_numbers: tl.tensor, split_counts: tl.tensor, slopes: tl.tensor, bias: tl.tensor,
    token_stride: int, head_stride: int, scale: float, window: int, bias_width: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    KEYS: tl.constexpr = _keys_at_a_time(ROWS, MAIN + REST, query.dtype.element_ty == tl.float32, bias is not None)
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    length = tl.load(lengths + tile).to(tl.int32)
    if length == 0:
        return
    first = tl.load(query_starts + tile)
    table = tl.load(table_starts + tile)
    start = tl.load(positions + first).to(tl.int32)

    within, heads = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    valid = within < length
    queries = query + (first + within) * token_stride + heads * head_stride
    query_main = _load_features(queries, valid, 0, MAIN, SIZE)
    acc_main = tl.zeros((ROWS, MAIN), tl.float32)
    if REST:
        query_rest = _load_features(queries, valid, MAIN, REST, SIZE)
        acc_rest = tl.zeros((ROWS, REST), tl.float32)
    if slopes is not None:
        slope = tl.load(slopes + heads)[:, None] * LOG2_E

    if blocks is None:
        begin, end, splits = 0, tl.load(seq_lengths + tile).to(tl.int32), 1
    else:
        splits, begin = tl.load(split_counts + tile).to(tl.int32), tl.maximum(start + 1 - window, 0) // KEYS * KEYS
        split_size = (start + length - begin + splits * KEYS - 1) // (splits * KEYS) * KEYS
        begin += tl.load(split_numbers + tile).to(tl.int32) * split_size
        end = tl.minimum(begin + split_size, start + length)
    row_max = tl.full((ROWS,), -1e30, tl.float32)  # Finite: a row's keys may all be masked in an iteration.
    row_sum = tl.zeros((ROWS,), tl.float32)
    for key_start in range(begin, end, KEYS):
        key_pos = key_start + tl.arange(0, KEYS)
        written, distance = key_pos < end, (start + within)[:, None] - key_pos[None, :]
        if blocks is None:
            offsets = (table + key_pos) * token_stride + kv_head * head_stride
            visible = written[None, :]
        else:
            written &= key_pos > start - window  # Older blocks may be freed.
            block = tl.load(blocks + table + key_pos // _KV_BLOCK, written, other=0).to(tl.int64)
            offsets = ((block * KV_HEADS + kv_head) * _KV_BLOCK + key_pos % _KV_BLOCK) * SIZE
            visible = (distance >= 0) & (distance < window)
        scores = tl.zeros((ROWS, KEYS), tl.float32)
        if query.dtype.element_ty == tl.float32:
            # No tensor cores: a thread holds the whole depth of both operands, so a whole head would spill.
            for at in range(0, SIZE, _FP32_DEPTH):
                some_keys = _load_features(keys + offsets, written, at, _FP32_DEPTH, SIZE)
                scores = dot(_load_features(queries, valid, at, _FP32_DEPTH, SIZE), tl.trans(some_keys), scores)
        else:
            scores = dot(query_main, tl.trans(_load_features(keys + offsets, written, 0, MAIN, SIZE)), scores)
            if REST:
                scores = dot(query_rest, tl.trans(_load_features(keys + offsets, written, MAIN, REST, SIZE)), scores)
        scores *= scale
        if slopes is not None:
            scores -= slope * distance.to(tl.float32)
        if bias is not None:
            middles = bias + heads[:, None] * bias_width + bias_width // 2
            scores += tl.load(middles + distance, valid[:, None] & visible, other=0.0) * LOG2_E
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        weights = weights.to(query.dtype.element_ty)
        acc_main = dot(weights, _load_features(values + offsets, written, 0, MAIN, SIZE), acc_main * rescale[:, None])
        if REST:
            value_rest = _load_features(values + offsets, written, MAIN, REST, SIZE)
            acc_rest = dot(weights, value_rest, acc_rest * rescale[:, None])

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    if splits == 1:
        outputs = output + ((first + within) * (KV_HEADS * GROUP) + heads) * SIZE
        _store_features(outputs, acc_main / row_sum[:, None], valid, 0, SIZE)
        if REST:
            _store_features(outputs, acc_rest / row_sum[:, None], valid, MAIN, SIZE)
    else:
        part = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        tl.store(lse + part, row_max + tl.log2(row_sum), valid)
        _store_features(parts + part * SIZE, acc_main / row_sum[:, None], valid, 0, SIZE)
        if REST:
            _store_features(parts + part * SIZE, acc_rest / row_sum[:, None], valid, MAIN, SIZE)


@triton.jit
def _merge(
    parts: tl.tensor, lse: tl.tensor, output: tl.tensor,
    query_starts: tl.tensor, lengths: tl.tensor, split_numbers: tl.tensor, split_counts: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of a context's splits share out its rows."""
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    count = tl.load(split_counts + tile).to(tl.int32)
    if count <= 1:
        return
    number, first = tl.load(split_numbers + tile).to(tl.int32), tl.load(query_starts + tile)
    rows = tl.load(lengths + tile).to(tl.int32) * GROUP
    splits, features = tl.arange(0, SPLITS), tl.arange(0, BLOCK)
    for row in range(tl.program_id(1) * count + number, rows, tl.num_programs(1) * count):
        part = ((tile - number + splits) * KV_HEADS + kv_head) * ROWS + row
        logs = tl.load(lse + part, splits < count, other=float("-inf"))
        weights = tl.exp2(logs - tl.max(logs, 0))
        found = _load_features(parts + part * SIZE, splits < count, 0, BLOCK, SIZE)
        head = ((first + row // GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP
        merged = tl.sum(found * weights[:, None], 0) / tl.sum(weights, 0)
        tl.store(output + head * SIZE + features, merged, features < SIZE)
