"""The kernels that run before attention: RoPE, and the KV cache write."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mtnlg.model.rope import RopeSpec, rope_cos_sin
from mtnlg_serve.backends.base import KV_BLOCK_SIZE

_KV_BLOCK = tl.constexpr(KV_BLOCK_SIZE)
_PROGRAM_ELEMENTS = 1024  # A program takes whole heads, of one token or of several.


def rope_table(spec: RopeSpec, context: int) -> torch.Tensor:
    """Each position's cosines, then its sines. With longrope, the rows of short sequences come first."""
    lengths = [context] if spec.long_above is None else [spec.long_above, context]
    parts = (rope_cos_sin(spec, torch.arange(length), torch.tensor([length])) for length in lengths)
    return torch.cat([torch.cat(cos_sin, dim=1) for cos_sin in parts])


def rope(
    query: torch.Tensor,
    key: torch.Tensor,
    positions: torch.Tensor,
    table: torch.Tensor,
    sequence_lengths: torch.Tensor | None = None,
    long_above: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """RoPE on two [tokens, heads, head_size] in one launch. The last two arguments are for longrope."""
    query, key = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key))
    (tokens, heads, size), count, half = query.shape, query.shape[1] + key.shape[1], table.shape[1] // 2
    both, (rows, block) = query.new_empty(tokens, count, size), _program_shape(max(half, size - 2 * half))
    _rope[(triton.cdiv(tokens * count, rows),)](
        query, key, both, positions, sequence_lengths, table, tokens, *query.stride()[:2], *key.stride()[:2],
        heads, count, size, half, long_above, rows, block,
    )  # fmt: skip
    return both[:, :heads], both[:, heads:]


def write_cache(
    key: torch.Tensor, value: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
) -> None:
    """Put each token's key and value in its slot, unless that is -1."""
    (tokens, count, size), (rows, block) = key.shape, _program_shape(key.shape[2])
    strides, grid = (*key.stride()[:2], *value.stride()[:2]), (triton.cdiv(tokens * count, rows),)
    _write[grid](key, value, keys, values, slots, tokens, *strides, count, size, rows, block)


def _program_shape(width: int) -> tuple[int, int]:
    block = triton.next_power_of_2(width)
    return max(1, min(64, _PROGRAM_ELEMENTS // block)), block


@triton.jit(do_not_specialize=["tokens"])
def _rope(
    query: tl.tensor, key: tl.tensor, both: tl.tensor, positions: tl.tensor, lengths: tl.tensor, table: tl.tensor,
    tokens: int, QUERY_TOKEN_STRIDE: tl.constexpr, QUERY_HEAD_STRIDE: tl.constexpr,
    KEY_TOKEN_STRIDE: tl.constexpr, KEY_HEAD_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr, LONG_ABOVE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows, features = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, head = (rows // COUNT).to(tl.int64), rows % COUNT
    query_head = query + token * QUERY_TOKEN_STRIDE + head * QUERY_HEAD_STRIDE
    key_head = key + token * KEY_TOKEN_STRIDE + (head - QUERIES) * KEY_HEAD_STRIDE
    source = tl.where(head < QUERIES, query_head, key_head) + features
    target, valid = both + rows.to(tl.int64) * SIZE + features, token < tokens
    place = tl.load(positions + token, valid, other=0)
    if lengths is not None:
        place += tl.where(tl.load(lengths + token, valid, other=0) > LONG_ABOVE, LONG_ABOVE, 0)
    angle, rotated = table + place * (2 * HALF) + features, valid & (features < HALF)
    cos, sin = tl.load(angle, rotated), tl.load(angle + HALF, rotated)
    first, second = tl.load(source, rotated).to(tl.float32), tl.load(source + HALF, rotated).to(tl.float32)
    tl.store(target, first * cos - second * sin, rotated)
    tl.store(target + HALF, second * cos + first * sin, rotated)
    if SIZE > 2 * HALF:
        kept = valid & (features < SIZE - 2 * HALF)
        tl.store(target + 2 * HALF, tl.load(source + 2 * HALF, kept), kept)


@triton.jit(do_not_specialize=["tokens"])
def _write(
    key: tl.tensor, value: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor, tokens: int,
    KEY_TOKEN_STRIDE: tl.constexpr, KEY_HEAD_STRIDE: tl.constexpr,
    VALUE_TOKEN_STRIDE: tl.constexpr, VALUE_HEAD_STRIDE: tl.constexpr,
    COUNT: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows, features = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, head = (rows // COUNT).to(tl.int64), rows % COUNT
    slot = tl.load(slots + token, token < tokens, other=-1)
    valid = (slot >= 0) & (features < SIZE)
    offsets = ((slot // _KV_BLOCK * COUNT + head) * _KV_BLOCK + slot % _KV_BLOCK) * SIZE + features
    new_keys = tl.load(key + token * KEY_TOKEN_STRIDE + head * KEY_HEAD_STRIDE + features, valid)
    new_values = tl.load(value + token * VALUE_TOKEN_STRIDE + head * VALUE_HEAD_STRIDE + features, valid)
    tl.store(keys + offsets, new_keys, valid)
    tl.store(values + offsets, new_values, valid)
