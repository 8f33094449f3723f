"""The kernels that run before attention: RoPE, and the KV cache write."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mtnlg_serve.backends.base import KV_BLOCK_SIZE

_KV_BLOCK = tl.constexpr(KV_BLOCK_SIZE)
_HEADS = tl.constexpr(8)  # In one program.


def rope(
    query: torch.Tensor, key: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """RoPE on two [tokens, heads, head_size] in one launch. `cos_sin` has each position's cosines, then its sines."""
    (tokens, heads, size), count = query.shape, query.shape[1] + key.shape[1]
    both, grid = query.new_empty(tokens, count, size), (tokens, triton.cdiv(count, _HEADS.value))
    sizes = heads, count, size, cos_sin.shape[1] // 2, triton.next_power_of_2(size)
    _rope[grid](query, key, both, positions, cos_sin, *query.stride(), *key.stride(), *sizes)
    return both[:, :heads], both[:, heads:]


def write_cache(
    key: torch.Tensor, value: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
) -> None:
    """Put each token's key and value in its slot, unless that is -1."""
    tokens, count, size = key.shape
    strides, grid = (*key.stride()[:2], *value.stride()[:2]), (tokens, triton.cdiv(count, _HEADS.value))
    _write[grid](key, value, keys, values, slots, *strides, count, size, triton.next_power_of_2(size))


@triton.jit
def _rope(
    query: tl.tensor, key: tl.tensor, both: tl.tensor, positions: tl.tensor, cos_sin: tl.tensor,
    query_token_stride: int, query_head_stride: int, query_feature_stride: int,
    key_token_stride: int, key_head_stride: int, key_feature_stride: int,
    QUERIES: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, features = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    valid, rotated, is_query = (heads < COUNT) & (features < SIZE), features < 2 * HALF, heads < QUERIES
    query_head = query + token * query_token_stride + heads * query_head_stride
    key_head = key + token * key_token_stride + (heads - QUERIES) * key_head_stride
    source = tl.where(is_query, query_head, key_head)
    stride = tl.where(is_query, query_feature_stride, key_feature_stride)
    own = tl.load(source + features * stride, valid, other=0.0).to(tl.float32)
    partner = tl.load(source + (features + HALF) % (2 * HALF) * stride, valid & rotated, other=0.0).to(tl.float32)
    angle = cos_sin + tl.load(positions + token) * 2 * HALF + features % HALF
    cos, sin = tl.load(angle, rotated, other=1.0), tl.load(angle + HALF, rotated, other=0.0)
    result = own * cos + partner * tl.where(features < HALF, -sin, sin)
    tl.store(both + (token * COUNT + heads) * SIZE + features, result, valid)


@triton.jit
def _write(
    key: tl.tensor, value: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    key_token_stride: int, key_head_stride: int, value_token_stride: int, value_head_stride: int,
    COUNT: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    if slot < 0:
        return
    heads, features = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    valid = (heads < COUNT) & (features < SIZE)
    offsets = ((slot // _KV_BLOCK * COUNT + heads) * _KV_BLOCK + slot % _KV_BLOCK) * SIZE + features
    new_keys = tl.load(key + token * key_token_stride + heads * key_head_stride + features, valid)
    new_values = tl.load(value + token * value_token_stride + heads * value_head_stride + features, valid)
    tl.store(keys + offsets, new_keys, valid)
    tl.store(values + offsets, new_values, valid)
