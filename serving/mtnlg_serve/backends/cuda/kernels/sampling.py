"""The two reductions over rows of logits that `backends.base` defines. A program answers one query."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

_BLOCK = 4096


def find_best(logits: torch.Tensor, first_id: int, queries: torch.Tensor) -> torch.Tensor:
    """`SampleResult`s as fp32 [queries, 3], from fp64 rows of: row, temperature, floor, key's low half, high half."""
    results, count = logits.new_empty(len(queries), 3), logits.shape[1]
    _best[(len(queries),)](logits, queries, results, first_id, count, _block(count), num_warps=16)
    return results


def find_mass(logits: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """`MassResult`s as fp32 [queries, 4], from `MassQuery`s as fp64 rows."""
    results, count = logits.new_empty(len(queries), 4), logits.shape[1]
    _mass[(len(queries),)](logits, queries, results, count, _block(count), num_warps=16)
    return results


def _block(count: int) -> int:
    return min(_BLOCK, triton.next_power_of_2(count))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_noise(ids: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(ids.to(tl.uint32) ^ low) + high)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log1p(-uniform), by undoing the rounding of 1 - uniform. The smallest values are the ones that win.
    rest = 1 - uniform
    kept = 1 - rest
    return -tl.log(uniform * tl.where(kept == 0, 1.0, -tl.log(rest) / tl.maximum(kept, 2.0**-24)))


@triton.jit(do_not_specialize=["first_id"])
def _best(
    logits: tl.tensor, queries: tl.tensor, results: tl.tensor, first_id: int, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    query, result = queries + tl.program_id(0) * 5, results + tl.program_id(0) * 3
    row = logits + tl.load(query).to(tl.int64) * COUNT
    temperature, floor = tl.load(query + 1).to(tl.float32), tl.load(query + 2).to(tl.float32)
    low, high = tl.load(query + 3).to(tl.int64).to(tl.uint32), tl.load(query + 4).to(tl.int64).to(tl.uint32)
    tops, winners = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < COUNT, other=float("-inf"))
        scores = values
        if temperature > 0:
            scores = values / temperature + _gumbel_noise(first_id + columns, low, high)
        better = (values > floor) & (scores > tops)
        tops, winners = tl.where(better, scores, tops), tl.where(better, columns, winners)
    top = tl.max(tops, 0)
    column, any_above = tl.min(tl.where(tops == top, winners, COUNT), 0), top > float("-inf")
    tl.store(result, top)
    tl.store(result + 1, tl.load(row + column, any_above, other=float("-inf")))
    tl.store(result + 2, tl.where(any_above, first_id + column, -1).to(tl.float32))


@triton.jit
def _mass(logits: tl.tensor, queries: tl.tensor, results: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    query, result = queries + tl.program_id(0) * 3, results + tl.program_id(0) * 4
    row = logits + tl.load(query).to(tl.int64) * COUNT
    temperature, threshold = tl.load(query + 1).to(tl.float32), tl.load(query + 2).to(tl.float32)
    tops = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tops = tl.maximum(tops, tl.load(row + columns, columns < COUNT, other=float("-inf")))
    top = tl.max(tops, 0)
    origin = tl.where(top == float("-inf"), 0.0, top)
    totals, aboves = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    counts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < COUNT, other=float("-inf"))
        weights, above = tl.exp((values - origin) / temperature), values > threshold
        totals += weights
        aboves += tl.where(above, weights, 0.0)
        counts += above.to(tl.int32)
    tl.store(result, top)
    tl.store(result + 1, tl.sum(totals, 0))
    tl.store(result + 2, tl.sum(aboves, 0))
    tl.store(result + 3, tl.sum(counts, 0).to(tl.float32))
