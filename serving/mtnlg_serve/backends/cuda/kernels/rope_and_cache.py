"""What happens to a step's heads before attention: rotary positions, and the write to the cache."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mtnlg_serve.backends.base import KV_BLOCK_SIZE

_KV_BLOCK = tl.constexpr(KV_BLOCK_SIZE)
_HEADS = tl.constexpr(8)  # In one program.


def rotate_in_place(heads: torch.Tensor, positions: torch.Tensor, turns: torch.Tensor) -> None:
    """RoPE on [tokens, heads, head_size]. `turns` has each position's cosines, then its sines."""
    (tokens, count, _), pairs = heads.shape, turns.shape[1] // 2
    grid = (tokens, triton.cdiv(count, _HEADS.value))
    _rotate[grid](heads, positions, turns, *heads.stride()[:2], count, pairs, triton.next_power_of_2(pairs))


def write_cache(
    key: torch.Tensor, value: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
) -> None:
    """Put each token's key and value in its slot, unless that is -1."""
    tokens, count, size = key.shape
    strides, grid = (*key.stride()[:2], *value.stride()[:2]), (tokens, triton.cdiv(count, _HEADS.value))
    _write[grid](key, value, keys, values, slots, *strides, count, size, triton.next_power_of_2(size))


@triton.jit
def _rotate(
    heads: tl.tensor, positions: tl.tensor, turns: tl.tensor, token_stride: int, head_stride: int,
    COUNT: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    mine, pairs = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    turn = turns + tl.load(positions + token) * 2 * HALF + pairs
    cos, sin = tl.load(turn, pairs < HALF, other=0.0), tl.load(turn + HALF, pairs < HALF, other=0.0)
    places, real = heads + token * token_stride + mine * head_stride + pairs, (mine < COUNT) & (pairs < HALF)
    first = tl.load(places, real, other=0.0).to(tl.float32)
    second = tl.load(places + HALF, real, other=0.0).to(tl.float32)
    tl.debug_barrier()  # Several threads may read an element that one of them writes.
    tl.store(places, first * cos - second * sin, real)
    tl.store(places + HALF, second * cos + first * sin, real)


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
    mine, features = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    real = (mine < COUNT) & (features < SIZE)
    offsets = ((slot // _KV_BLOCK * COUNT + mine) * _KV_BLOCK + slot % _KV_BLOCK) * SIZE + features
    new_keys = tl.load(key + token * key_token_stride + mine * key_head_stride + features, real)
    new_values = tl.load(value + token * value_token_stride + mine * value_head_stride + features, real)
    tl.store(keys + offsets, new_keys, real)
    tl.store(values + offsets, new_values, real)
