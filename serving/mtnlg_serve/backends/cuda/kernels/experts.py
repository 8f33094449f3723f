"""Routing, and the sum over each token's experts. No shape depends on the routing, so a CUDA graph can hold them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from mtnlg.model.experts import ExpertsSpec, Routing
from mtnlg_serve.backends.cuda.kernels.matmul import ExpertRows

_BLOCK = tl.constexpr(1024)


@dataclass(frozen=True)
class SortedRouting(Routing):
    """A padding token has chosen -1."""

    rows: ExpertRows


def route(logits: torch.Tensor, slots: torch.Tensor, spec: ExpertsSpec) -> SortedRouting:
    """From the router's fp32 logits, which become the probabilities. A token whose slot is -1 is padding."""
    tokens, own, block = len(logits), spec.own, triton.next_power_of_2(spec.experts)
    chosen, weights = logits.new_empty(tokens, spec.top_k, dtype=torch.int32), logits.new_empty(tokens, spec.top_k)
    rows = max(1, 512 // block)
    _route[(triton.cdiv(tokens, rows),)](
        logits, slots, chosen, weights, tokens, spec.experts, spec.top_k, spec.renormalize,
        rows, block, triton.next_power_of_2(spec.top_k),
    )  # fmt: skip
    pairs, counts = chosen.new_empty(len(own), tokens), chosen.new_empty(len(own))
    _find_pairs[(len(own),)](chosen, pairs, counts, tokens, own.start, spec.top_k)
    total = tokens * spec.top_k
    return SortedRouting(spec, logits, chosen, weights, ExpertRows(pairs, counts, total, -(-total // spec.experts)))


def combine(outputs: torch.Tensor, routing: Routing) -> torch.Tensor:
    """From a row for each pair to this rank's part of each token's weighted sum, added in routing order."""
    spec, result = routing.spec, outputs.new_empty(len(routing.chosen), outputs.shape[1])
    block = min(triton.next_power_of_2(size := result.shape[1]), _BLOCK.value)
    rows = _BLOCK.value // block
    _combine[triton.cdiv(len(result), rows), triton.cdiv(size, block)](
        outputs, routing.chosen, routing.weights, result, len(result), spec.own.start, spec.own.stop,
        spec.top_k, size, rows, block,
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor, slots: tl.tensor, chosen: tl.tensor, weights: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, TOP_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    experts, ranks = tl.arange(0, BLOCK)[None, :], tl.arange(0, TOP_BLOCK)[None, :]
    own, valid = logits + rows * EXPERTS + experts, (rows < tokens) & (experts < EXPERTS)
    scores = tl.load(own, valid, other=float("-inf"))
    scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    total = tl.sum(scores, 1, keep_dims=True)
    tl.store(own, scores / total, valid)
    # A NaN must still choose experts that exist. It reaches the weights through `total`.
    left = tl.where(experts < EXPERTS, tl.where(scores > 0, scores, 0.0), -1.0)
    best, shares = tl.zeros((ROWS, TOP_BLOCK), tl.int32), tl.zeros((ROWS, TOP_BLOCK), tl.float32)
    for rank in range(TOP_K):
        top = tl.max(left, 1, keep_dims=True)
        expert = tl.min(tl.where(left == top, experts, BLOCK), 1, keep_dims=True)  # The lowest number wins a tie.
        best, shares = tl.where(ranks == rank, expert, best), tl.where(ranks == rank, top / total, shares)
        left = tl.where(experts == expert, -1.0, left)
    if RENORMALIZE:
        shares /= tl.sum(shares, 1, keep_dims=True)
    is_real, wanted = tl.load(slots + rows, rows < tokens, other=-1) >= 0, (rows < tokens) & (ranks < TOP_K)
    tl.store(chosen + rows * TOP_K + ranks, tl.where(is_real, best, -1), wanted)
    tl.store(weights + rows * TOP_K + ranks, shares, wanted)


@triton.jit(do_not_specialize=["tokens", "first"])
def _find_pairs(
    chosen: tl.tensor, pairs: tl.tensor, counts: tl.tensor, tokens: int, first: int, TOP_K: tl.constexpr
) -> None:
    """A program lists one expert's pairs, in order."""
    expert, count = tl.program_id(0), 0
    for start in range(0, tokens * TOP_K, _BLOCK):
        numbers = start + tl.arange(0, _BLOCK)
        is_own = tl.load(chosen + numbers, numbers < tokens * TOP_K, other=-1) == first + expert
        tl.store(pairs + expert * tokens + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, numbers, is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens", "first", "stop"])
def _combine(
    outputs: tl.tensor, chosen: tl.tensor, weights: tl.tensor, result: tl.tensor, tokens: int, first: int, stop: int,
    TOP_K: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for rank in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        pairs = rows * TOP_K + rank
        experts = tl.load(chosen + pairs, rows < tokens, other=-1)
        is_own = (experts >= first) & (experts < stop)
        found = tl.load(outputs + pairs * SIZE + features, is_own & (features < SIZE), other=0.0)
        total += found.to(tl.float32) * tl.load(weights + pairs, is_own, other=0.0)
    tl.store(result + rows * SIZE + features, total, (rows < tokens) & (features < SIZE))
