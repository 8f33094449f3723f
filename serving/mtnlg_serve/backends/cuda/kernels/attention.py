"""Attention for spans of any lengths: causal over a paged cache, or bidirectional within the step, with no padding.

A program takes one tile (a few consecutive tokens of one span), one KV head with all the query heads that share it,
and one split of the context. Cached keys and values are [pages, kv_heads, PAGE_SIZE, head_size]; others are laid out as
the query is.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mtnlg.model.attention import AttentionSpec
from mtnlg_serve.backends.base import KV_BLOCK_SIZE
from mtnlg_serve.backends.cuda.kernels.common import dot

_KV_BLOCK = tl.constexpr(KV_BLOCK_SIZE)
_LOG2_E = 1.4426950408889634
_NO_WINDOW = 2**30


class Tiles(NamedTuple):
    """int64 tensors with an element for each tile, but for `blocks`."""

    firsts: torch.Tensor  # The index of its first token in the step.
    lengths: torch.Tensor  # 0 for padding.
    tables: torch.Tensor  # Where its sequence's pages start in `blocks`; with no cache, its sequence's first token.
    blocks: torch.Tensor | None
    rows: int  # A power of two from 16, and at least any tile's length times the query heads of a KV head.
    splits: int  # A power of two.
    ends: torch.Tensor | None = None  # With no cache: its sequence's length.


def attend(
    spec: AttentionSpec,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    positions: torch.Tensor,
    tiles: Tiles,
) -> torch.Tensor:
    """[tokens, heads, head_size]. Tokens in no tile are left unwritten."""
    tokens, size, splits = len(query), spec.head_size, tiles.splits
    mixed = query.new_empty(query.shape)
    parts = mixed if splits == 1 else query.new_empty(tokens, spec.heads, splits, size, dtype=torch.float32)
    log_sums = query.new_empty(tokens, spec.heads, splits, dtype=torch.float32)
    # Blocks are powers of two: a head of 152 or 160 is 128 + 32, where padding would make it 256.
    main = max(16, 1 << size.bit_length() - 1)
    rest = max(16, triton.next_power_of_2(size - main)) if size > main else 0
    key_bytes = (main + rest) * query.element_size()
    _attend[len(tiles.firsts), spec.kv_heads, splits](
        query, keys, values, parts, log_sums, positions, tiles.firsts, tiles.lengths, tiles.tables, tiles.blocks,
        tiles.ends, query.stride(0), query.stride(1), spec.scale * _LOG2_E, min(spec.window or _NO_WINDOW, _NO_WINDOW),
        KV_HEADS=spec.kv_heads, GROUP=spec.heads // spec.kv_heads, SIZE=size, MAIN=main, REST=rest,
        ROWS=tiles.rows, KEYS=64 if key_bytes <= 256 else 32 if key_bytes <= 512 else 16, SPLITS=splits,
        num_warps=4, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        _merge[(tokens * spec.heads,)](parts, log_sums, mixed, size, triton.next_power_of_2(size), splits)
    return mixed


@triton.jit
def _features(
    starts: tl.tensor, wanted: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Zeros for what is not wanted: an unwritten slot may hold a NaN, which a weight of 0 would not hide."""
    features = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(starts[:, None] + features, wanted[:, None] & (features < SIZE), other=0.0)


@triton.jit
def _attend(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, parts: tl.tensor, log_sums: tl.tensor,
    positions: tl.tensor, firsts: tl.tensor, lengths: tl.tensor, tables: tl.tensor, blocks: tl.tensor,
    ends: tl.tensor, token_stride: int, head_stride: int, scale: float, window: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length = tl.load(lengths + tile).to(tl.int32)
    if length == 0:
        return
    first = tl.load(firsts + tile)
    table = tl.load(tables + tile)
    start = tl.load(positions + first).to(tl.int32)

    within, heads = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    real = within < length
    queries = query + (first + within) * token_stride + heads * head_stride
    query_main = _features(queries, real, 0, MAIN, SIZE)
    mixed_main = tl.zeros((ROWS, MAIN), tl.float32)
    if REST:
        query_rest = _features(queries, real, MAIN, REST, SIZE)
        mixed_rest = tl.zeros((ROWS, REST), tl.float32)

    if blocks is None:
        oldest, newest = 0, tl.load(ends + tile).to(tl.int32)
    else:
        oldest, newest = tl.maximum(start + 1 - window, 0) // KEYS * KEYS, start + length
    share = tl.cdiv(newest - oldest, SPLITS * KEYS) * KEYS
    begin = oldest + split * share
    end = tl.minimum(begin + share, newest)
    top = tl.full((ROWS,), -1e30, tl.float32)  # Finite, since a row may see nothing in a block or a split.
    total = tl.zeros((ROWS,), tl.float32)
    for block in range(begin, end, KEYS):
        places = block + tl.arange(0, KEYS)
        written = places < end
        if blocks is None:
            offsets = (table + places) * token_stride + kv_head * head_stride
            seen = written[None, :]
        else:
            block = tl.load(blocks + table + places // _KV_BLOCK, written, other=0)  # 64 bits, and so are the offsets.
            offsets = ((block * KV_HEADS + kv_head) * _KV_BLOCK + places % _KV_BLOCK) * SIZE
            distance = (start + within)[:, None] - places[None, :]
            seen = (distance >= 0) & (distance < window)
        scores = tl.zeros((ROWS, KEYS), tl.float32)
        scores = dot(query_main, tl.trans(_features(keys + offsets, written, 0, MAIN, SIZE)), scores)
        if REST:
            scores = dot(query_rest, tl.trans(_features(keys + offsets, written, MAIN, REST, SIZE)), scores)
        scores = tl.where(seen, scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        weights = weights.to(query_main.dtype)
        mixed_main = dot(weights, _features(values + offsets, written, 0, MAIN, SIZE), mixed_main * fade[:, None])
        if REST:
            value_rest = _features(values + offsets, written, MAIN, REST, SIZE)
            mixed_rest = dot(weights, value_rest, mixed_rest * fade[:, None])

    total = tl.where(total == 0, 1.0, total)
    part = ((first + within) * (KV_HEADS * GROUP) + heads) * SPLITS + split
    features = tl.arange(0, MAIN)[None, :]
    tl.store(parts + part[:, None] * SIZE + features, mixed_main / total[:, None], real[:, None] & (features < SIZE))
    if REST:
        others = MAIN + tl.arange(0, REST)[None, :]
        tl.store(parts + part[:, None] * SIZE + others, mixed_rest / total[:, None], real[:, None] & (others < SIZE))
    if SPLITS > 1:
        tl.store(log_sums + part, top + tl.log2(total), real)


@triton.jit
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    mixed: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    head, features = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + splits)
    weights = tl.exp2(logs - tl.max(logs, 0))
    found = tl.load(parts + splits[:, None] * SIZE + features[None, :], features[None, :] < SIZE, other=0.0)
    tl.store(mixed + head * SIZE + features, tl.sum(found * weights[:, None], 0) / tl.sum(weights, 0), features < SIZE)
