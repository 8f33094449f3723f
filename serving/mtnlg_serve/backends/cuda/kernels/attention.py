"""Variable-length flash attention: causal over a paged KV cache, or bidirectional within the batch.

A program takes one tile (a few consecutive tokens of one sequence), one KV head with its GQA group of query heads,
and one split of the context (split-KV). Cached keys and values are [blocks, kv_heads, KV_BLOCK_SIZE, head_size].
Uncached ones are laid out as the query is.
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

    query_starts: torch.Tensor  # The index of its first token in the step.
    lengths: torch.Tensor  # 0 for padding.
    table_starts: torch.Tensor  # Where its block table starts in `blocks`. With no cache: its sequence's first token.
    blocks: torch.Tensor | None
    rows: int  # A power of two from 16, and at least any tile's length times the query heads of a KV head.
    splits: int  # A power of two.
    seq_lengths: torch.Tensor | None = None  # With no cache: its sequence's length.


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
    output = query.new_empty(query.shape)
    parts = output if splits == 1 else query.new_empty(tokens, spec.heads, splits, size, dtype=torch.float32)
    lse = query.new_empty(tokens, spec.heads, splits, dtype=torch.float32)
    # Triton's shapes are powers of two: a head of 152 or 160 is 128 + 32, where padding would make it 256.
    main = max(16, 1 << size.bit_length() - 1)
    rest = max(16, triton.next_power_of_2(size - main)) if size > main else 0
    key_bytes, window = (main + rest) * query.element_size(), min(spec.window or _NO_WINDOW, _NO_WINDOW)
    _attend[len(tiles.query_starts), spec.kv_heads, splits](
        query, keys, values, parts, lse, positions, tiles.query_starts, tiles.lengths, tiles.table_starts,
        tiles.blocks, tiles.seq_lengths, *query.stride()[:2], spec.scale * _LOG2_E, window,
        KV_HEADS=spec.kv_heads, GROUP=spec.heads // spec.kv_heads, SIZE=size, MAIN=main, REST=rest,
        ROWS=tiles.rows, KEYS=64 if key_bytes <= 256 else 32 if key_bytes <= 512 else 16, SPLITS=splits,
        num_warps=4, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        _merge[(tokens * spec.heads,)](parts, lse, output, size, triton.next_power_of_2(size), splits)
    return output


@triton.jit
def _load_features(
    starts: tl.tensor, mask: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Loads zeros where masked: an unwritten slot may hold a NaN, which a weight of 0 would not hide."""
    features = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(starts[:, None] + features, mask[:, None] & (features < SIZE), other=0.0)


@triton.jit
def _attend(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, parts: tl.tensor, lse: tl.tensor,
    positions: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor, table_starts: tl.tensor, blocks: tl.tensor,
    seq_lengths: tl.tensor, token_stride: int, head_stride: int, scale: float, window: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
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

    if blocks is None:
        kv_start, kv_end = 0, tl.load(seq_lengths + tile).to(tl.int32)
    else:
        kv_start, kv_end = tl.maximum(start + 1 - window, 0) // KEYS * KEYS, start + length
    split_size = tl.cdiv(kv_end - kv_start, SPLITS * KEYS) * KEYS
    begin = kv_start + split * split_size
    end = tl.minimum(begin + split_size, kv_end)
    row_max = tl.full((ROWS,), -1e30, tl.float32)  # Finite: a row's keys may all be masked in an iteration.
    row_sum = tl.zeros((ROWS,), tl.float32)
    for key_start in range(begin, end, KEYS):
        key_pos = key_start + tl.arange(0, KEYS)
        written = key_pos < end
        if blocks is None:
            offsets = (table + key_pos) * token_stride + kv_head * head_stride
            visible = written[None, :]
        else:
            written &= key_pos > start - window  # Older blocks may be freed.
            block = tl.load(blocks + table + key_pos // _KV_BLOCK, written, other=0)  # 64 bits, and so are the offsets.
            offsets = ((block * KV_HEADS + kv_head) * _KV_BLOCK + key_pos % _KV_BLOCK) * SIZE
            distance = (start + within)[:, None] - key_pos[None, :]
            visible = (distance >= 0) & (distance < window)
        scores = tl.zeros((ROWS, KEYS), tl.float32)
        scores = dot(query_main, tl.trans(_load_features(keys + offsets, written, 0, MAIN, SIZE)), scores)
        if REST:
            scores = dot(query_rest, tl.trans(_load_features(keys + offsets, written, MAIN, REST, SIZE)), scores)
        scores = tl.where(visible, scores * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        weights = weights.to(query_main.dtype)
        acc_main = dot(weights, _load_features(values + offsets, written, 0, MAIN, SIZE), acc_main * rescale[:, None])
        if REST:
            value_rest = _load_features(values + offsets, written, MAIN, REST, SIZE)
            acc_rest = dot(weights, value_rest, acc_rest * rescale[:, None])

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    part = ((first + within) * (KV_HEADS * GROUP) + heads) * SPLITS + split
    features = tl.arange(0, MAIN)[None, :]
    tl.store(parts + part[:, None] * SIZE + features, acc_main / row_sum[:, None], valid[:, None] & (features < SIZE))
    if REST:
        others = MAIN + tl.arange(0, REST)[None, :]
        tl.store(parts + part[:, None] * SIZE + others, acc_rest / row_sum[:, None], valid[:, None] & (others < SIZE))
    if SPLITS > 1:
        tl.store(lse + part, row_max + tl.log2(row_sum), valid)


@triton.jit
def _merge(
    parts: tl.tensor, lse: tl.tensor, output: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    head, features = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(lse + splits)
    weights = tl.exp2(logs - tl.max(logs, 0))
    found = tl.load(parts + splits[:, None] * SIZE + features[None, :], features[None, :] < SIZE, other=0.0)
    tl.store(output + head * SIZE + features, tl.sum(found * weights[:, None], 0) / tl.sum(weights, 0), features < SIZE)
