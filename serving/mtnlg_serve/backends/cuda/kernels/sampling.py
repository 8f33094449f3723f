"""The two reductions over rows of logits that `backends.base` defines. A program answers one question."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

_BLOCK = 4096


def find_best(logits: torch.Tensor, first_id: int, draws: torch.Tensor) -> torch.Tensor:
    """`Best`s as fp32 [draws, 3], from fp64 rows of: row, temperature, floor, the key's low half and its high half."""
    found, count = logits.new_empty(len(draws), 3), logits.shape[1]
    _best[(len(draws),)](logits, draws, found, first_id, count, _block(count), num_warps=16)
    return found


def find_mass(logits: torch.Tensor, cuts: torch.Tensor) -> torch.Tensor:
    """`Mass`es as fp32 [cuts, 4], from `Cut`s as fp64 rows."""
    found, count = logits.new_empty(len(cuts), 4), logits.shape[1]
    _mass[(len(cuts),)](logits, cuts, found, count, _block(count), num_warps=16)
    return found


def _block(count: int) -> int:
    return min(_BLOCK, triton.next_power_of_2(count))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def _noise(ids: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(ids.to(tl.uint32) ^ low) + high)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log1p(-uniform), by undoing the rounding of 1 - uniform. The smallest values are the ones that win.
    rest = 1 - uniform
    kept = 1 - rest
    return -tl.log(uniform * tl.where(kept == 0, 1.0, -tl.log(rest) / tl.maximum(kept, 2.0**-24)))


@triton.jit(do_not_specialize=["first_id"])
def _best(
    logits: tl.tensor, draws: tl.tensor, found: tl.tensor, first_id: int, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    draw, answer = draws + tl.program_id(0) * 5, found + tl.program_id(0) * 3
    row = logits + tl.load(draw).to(tl.int64) * COUNT
    temperature, floor = tl.load(draw + 1).to(tl.float32), tl.load(draw + 2).to(tl.float32)
    low, high = tl.load(draw + 3).to(tl.int64).to(tl.uint32), tl.load(draw + 4).to(tl.int64).to(tl.uint32)
    tops, winners = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < COUNT, other=float("-inf"))
        scores = values
        if temperature > 0:
            scores = values / temperature + _noise(first_id + columns, low, high)
        better = (values > floor) & (scores > tops)
        tops, winners = tl.where(better, scores, tops), tl.where(better, columns, winners)
    top = tl.max(tops, 0)
    column, any_above = tl.min(tl.where(tops == top, winners, COUNT), 0), top > float("-inf")
    tl.store(answer, top)
    tl.store(answer + 1, tl.load(row + column, any_above, other=float("-inf")))
    tl.store(answer + 2, tl.where(any_above, first_id + column, -1).to(tl.float32))


@triton.jit
def _mass(logits: tl.tensor, cuts: tl.tensor, found: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    cut, answer = cuts + tl.program_id(0) * 3, found + tl.program_id(0) * 4
    row = logits + tl.load(cut).to(tl.int64) * COUNT
    temperature, threshold = tl.load(cut + 1).to(tl.float32), tl.load(cut + 2).to(tl.float32)
    tops = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tops = tl.maximum(tops, tl.load(row + columns, columns < COUNT, other=float("-inf")))
    top = tl.max(tops, 0)
    origin = tl.where(top == float("-inf"), 0.0, top)
    totals, aboves, counts = (
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.int32),
    )
    for start in range(0, COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < COUNT, other=float("-inf"))
        weights, above = tl.exp((values - origin) / temperature), values > threshold
        totals += weights
        aboves += tl.where(above, weights, 0.0)
        counts += above.to(tl.int32)
    tl.store(answer, top)
    tl.store(answer + 1, tl.sum(totals, 0))
    tl.store(answer + 2, tl.sum(aboves, 0))
    tl.store(answer + 3, tl.sum(counts, 0).to(tl.float32))
