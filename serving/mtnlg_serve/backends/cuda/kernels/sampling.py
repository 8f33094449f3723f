"""The two reductions over rows of logits that `backends.base` defines. A program answers one query.

Top-k, top-p and min-p are the rejection loop of `engine/sampling/sampler.py`, here within the program.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

_BLOCK = 4096
_MAX_HALVINGS = tl.constexpr(48)


def find_best(logits: torch.Tensor, first_id: int, queries: torch.Tensor) -> torch.Tensor:
    """`SampleResult`s as fp32 [queries, 3], from fp64 rows of: row, floor, key's low and high half, `SampleOptions`."""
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


@triton.jit
def _best_above(
    row: tl.tensor, floor: tl.tensor, temperature: tl.tensor, low: tl.tensor, high: tl.tensor, first_id: int,
    COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The best score among the logits above `floor`, and its column."""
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
    return top, tl.min(tl.where(tops == top, winners, COUNT), 0)


@triton.jit
def _highest(row: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    tops = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tops = tl.maximum(tops, tl.load(row + columns, columns < COUNT, other=float("-inf")))
    return tl.max(tops, 0)


@triton.jit
def _mass_above(
    row: tl.tensor, threshold: tl.tensor, top: tl.tensor, temperature: tl.tensor,
    COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """As in `MassResult`: the total, the mass above, and the count above."""
    totals, aboves = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    counts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, COUNT, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < COUNT, other=float("-inf"))
        weights, above = tl.exp((values - top) / temperature), values > threshold
        totals += weights
        aboves += tl.where(above, weights, 0.0)
        counts += above.to(tl.int32)
    return tl.sum(totals, 0), tl.sum(aboves, 0), tl.sum(counts, 0).to(tl.float32)


@triton.jit
def _is_rejected(
    row: tl.tensor, logit: tl.tensor, top: tl.tensor, temperature: tl.tensor,
    top_k: tl.tensor, top_p: tl.tensor, min_p: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether the options drop `logit`, which is below `top`."""
    total, above, count = _mass_above(row, logit, top, temperature, COUNT, BLOCK)
    own, has_top_k = tl.exp((logit - top) / temperature), top_k > 0
    rejected = (own < min_p) | (has_top_k & (count >= top_k)) | ((top_p < 1) & (above >= top_p * total))
    if (rejected == 0) & has_top_k & (top_p < 1) & (above >= top_p * (above + own)):
        # Top-p is a fraction of the top k's mass. That is `mass`, and `missing` more weights between `light` and
        # `heavy`. Halve that range until it settles the question, which takes a few passes and no sort.
        light, heavy, mass, missing = tl.zeros_like(own), own, above, top_k - count
        halvings = tl.zeros((), tl.int32)
        while (
            (above >= top_p * (mass + missing * light)) & (above < top_p * (mass + missing * heavy))
            & (halvings < _MAX_HALVINGS)
        ):  # fmt: skip
            middle = (light + heavy) / 2
            _, heavier, number = _mass_above(row, top + temperature * tl.log(middle), top, temperature, COUNT, BLOCK)
            few = number < top_k
            light, heavy = tl.where(few, light, middle), tl.where(few, middle, heavy)
            mass, missing = tl.where(few, heavier, mass), tl.where(few, top_k - number, missing)
            halvings += 1
        rejected = above >= top_p * (mass + missing * light)
    return rejected


@triton.jit(do_not_specialize=["first_id"])
def _best(
    logits: tl.tensor, queries: tl.tensor, results: tl.tensor, first_id: int, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    query, result = queries + tl.program_id(0) * 8, results + tl.program_id(0) * 3
    row, floor = logits + tl.load(query).to(tl.int64) * COUNT, tl.load(query + 1).to(tl.float32)
    low, high = tl.load(query + 2).to(tl.int64).to(tl.uint32), tl.load(query + 3).to(tl.int64).to(tl.uint32)
    temperature, top_k = tl.load(query + 4).to(tl.float32), tl.load(query + 5).to(tl.float32)
    top_p, min_p = tl.load(query + 6).to(tl.float32), tl.load(query + 7).to(tl.float32)
    top = tl.full((), float("-inf"), tl.float32)  # Stays so without options, and then nothing is rejected.
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        top = _highest(row, COUNT, BLOCK)
    score, column, searching = tl.zeros_like(floor), tl.zeros((), tl.int32), tl.full((), 1, tl.int1)
    while searching:
        score, column = _best_above(row, floor, temperature, low, high, first_id, COUNT, BLOCK)
        floor = tl.load(row + column, score > float("-inf"), other=float("-inf"))
        searching = (floor > float("-inf")) & (floor < top)
        if searching:
            searching = _is_rejected(row, floor, top, temperature, top_k, top_p, min_p, COUNT, BLOCK)
    tl.store(result, score)
    tl.store(result + 1, floor)
    tl.store(result + 2, tl.where(score > float("-inf"), first_id + column, -1).to(tl.float32))


@triton.jit
def _mass(logits: tl.tensor, queries: tl.tensor, results: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    query, result = queries + tl.program_id(0) * 3, results + tl.program_id(0) * 4
    row = logits + tl.load(query).to(tl.int64) * COUNT
    temperature, threshold = tl.load(query + 1).to(tl.float32), tl.load(query + 2).to(tl.float32)
    top = _highest(row, COUNT, BLOCK)
    origin = tl.where(top == float("-inf"), 0.0, top)
    total, above, count = _mass_above(row, threshold, origin, temperature, COUNT, BLOCK)
    tl.store(result, top)
    tl.store(result + 1, total)
    tl.store(result + 2, above)
    tl.store(result + 3, count)
