"""Flash attention over packed documents, for what torch's lacks: layout-free dropout, ALiBi, fp32 and any head size.

A program takes one tile of one document in one head. The backward pass has no atomics, so it is deterministic: one
kernel makes the queries' gradients, and another the keys' and the values'.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from mtnlg.model.attention import AttentionSpec, slope_tensor
from mtnlg.native.triton_common import LOG2_E, dot, head_parts, window_size
from mtnlg_train.layers.cuda.dropout import is_kept
from mtnlg_train.layers.dropout import HEAD_STEP, Mask

_HEAD_STEP = tl.constexpr(HEAD_STEP)
_VARYING = ["tiles", "window", "site", "threshold"]  # Or Triton would compile for each kind of value.


class Documents(NamedTuple):
    """The stretches of a micro-batch's tokens that attend only to themselves."""

    bounds: torch.Tensor  # int32: each one's first token, and then the number of tokens.
    offsets: torch.Tensor  # int32: where each begins within its sample.
    longest: int
    causal: bool


class _Tiling(NamedTuple):
    """A program holds `own` tokens, and goes through the others `step` at a time."""

    own: int
    step: int
    warps: int
    registers: int | None = None  # Unless it is told, ptxas may spill a small tile's, to run more programs at once.


def _tilings(features: int, dtype: torch.dtype) -> tuple[_Tiling, _Tiling, _Tiling]:
    """For the output, the queries' gradients and the keys' gradients: large tiles that spill no register."""
    if dtype == torch.float32:
        return (_Tiling(16, 16, 8, 255) if features <= 160 else _Tiling(16, 16, 16, 128),) * 3
    if features <= 64:
        return _Tiling(64, 64, 4), _Tiling(64, 32, 4), _Tiling(64, 32, 4)
    if features <= 160:
        return _Tiling(128, 32, 8), _Tiling(64, 32, 4), _Tiling(64, 32, 8)
    return _Tiling(64, 16, 8), _Tiling(32, 16, 8), _Tiling(32, 16, 8)


class FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        spec: AttentionSpec,
        documents: Documents,
        mask: Mask | None,
    ) -> torch.Tensor:
        heads = [x if x[0].is_contiguous() else x.contiguous() for x in (query, key, value)]
        output, logsumexp = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        ctx.save_for_backward(*heads, output, logsumexp)
        ctx.options = spec, documents, mask
        _launch(_output, [*heads, output, logsumexp], *ctx.options)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *heads, output, logsumexp = ctx.saved_tensors
        grads = [x.new_empty(x.shape) for x in heads]
        shared = [*heads, grad_output.contiguous(), logsumexp, torch.empty_like(logsumexp)]
        _launch(_query_grads, [*shared, output, grads[0]], *ctx.options)
        _launch(_key_grads, [*shared, *grads[1:]], *ctx.options)
        return *grads, None, None, None


def _launch(
    kernel: Any, tensors: list[torch.Tensor], spec: AttentionSpec, documents: Documents, mask: Mask | None
) -> None:
    size, query = spec.head_size, tensors[0]
    main, rest = head_parts(size)
    tiling = _tilings(main + rest, query.dtype)[(_output, _query_grads, _key_grads).index(kernel)]
    tiles = triton.cdiv(documents.longest, tiling.own)
    slopes = slope_tensor(spec.alibi_slopes, query.device) if spec.alibi_slopes else None
    dropout = (mask.seeds, mask.site, mask.threshold, mask.gain) if mask else (None, 0, 0, 1.0)
    # Strides are constants: of an argument, Triton would know only whether it is a multiple of 16.
    kernel[len(documents.offsets) * tiles, spec.kv_heads if kernel is _key_grads else spec.heads](
        *tensors, *(x.stride(0) for x in tensors[:3]), documents.bounds, documents.offsets, tiles,
        spec.scale, window_size(spec.window), slopes, *dropout,
        HEADS=spec.heads, GROUP=spec.heads // spec.kv_heads, CAUSAL=documents.causal, SIZE=size, MAIN=main, REST=rest,
        OWN=tiling.own, STEP=tiling.step, num_warps=tiling.warps, num_stages=2,
        maxnreg=tiling.registers,
    )  # fmt: skip


@triton.jit
def _locate(bounds: tl.tensor, offsets: tl.tensor, tiles: int) -> tuple[tl.tensor, ...]:
    """This program's tile, and its document's first token, length and offset."""
    document = tl.program_id(0) // tiles
    start = tl.load(bounds + document)
    length = tl.load(bounds + document + 1) - start
    return tl.program_id(0) % tiles, start.to(tl.int64), length, tl.load(offsets + document)


@triton.jit
def _load(
    head: tl.tensor, stride: int, token: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The two parts of one head's rows from `token` on, with zeros after `count`. With no REST, the second is idle."""
    rows, features = tl.arange(0, ROWS)[:, None], tl.arange(0, MAIN)[None, :]
    starts = head + token * stride + rows * stride
    main = tl.load(starts + features, (rows < count) & (features < SIZE), other=0.0)
    rest = main
    if REST:
        features = MAIN + tl.arange(0, REST)[None, :]
        rest = tl.load(starts + features, (rows < count) & (features < SIZE), other=0.0)
    return main, rest


@triton.jit
def _store(
    head: tl.tensor, stride: int, token: tl.tensor, count: tl.tensor, main: tl.tensor, rest: tl.tensor,
    factor: tl.tensor, SIZE: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    rows, features = tl.arange(0, main.shape[0])[:, None], tl.arange(0, main.shape[1])[None, :]
    starts = head + token * stride + rows * stride
    tl.store(starts + features, main * factor, (rows < count) & (features < SIZE))
    if REST:
        features = main.shape[1] + tl.arange(0, REST)[None, :]
        tl.store(starts + features, rest * factor, (rows < count) & (features < SIZE))


@triton.jit
def _products(a: tl.tensor, a_rest: tl.tensor, b: tl.tensor, b_rest: tl.tensor, REST: tl.constexpr) -> tl.tensor:
    """Of each row of `a` with each row of `b`."""
    total = dot(a, tl.trans(b), tl.zeros((a.shape[0], b.shape[0]), tl.float32))
    if REST:
        total = dot(a_rest, tl.trans(b_rest), total)
    return total


@triton.jit
def _add_weighted(
    total: tl.tensor, total_rest: tl.tensor, weights: tl.tensor, b: tl.tensor, b_rest: tl.tensor, REST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    weights = weights.to(b.dtype)
    if REST:
        total_rest = dot(weights, b_rest, total_rest)
    return dot(weights, b, total), total_rest


@triton.jit
def _scores(
    products: tl.tensor, queries: tl.tensor, keys: tl.tensor, length: tl.tensor, scale: float, window: int,
    slopes: tl.tensor, head: tl.tensor, CAUSAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """To base 2, and masked. `queries` and `keys` are positions in the document."""
    scores = products * (scale * LOG2_E)
    if slopes is not None:
        scores += (keys.to(tl.float32) - queries.to(tl.float32)) * (tl.load(slopes + head) * LOG2_E)
    # As an unsigned number, the distance to a later key is beyond any window.
    visible = (queries - keys).to(tl.uint32) < window if CAUSAL else keys < length
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _states(seeds: tl.tensor, inside: tl.tensor, site: tl.int64, head: tl.tensor) -> tl.tensor:
    return tl.load(seeds, inside, other=0) + (site + head.to(tl.int64) * _HEAD_STEP)


@triton.jit
def _key_range(
    first: tl.tensor, length: tl.tensor, window: int, OWN: tl.constexpr, CAUSAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return tl.maximum(first + 1 - window, 0), tl.minimum(first + OWN, length) if CAUSAL else length


@triton.jit(do_not_specialize=_VARYING)
def _output(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor, logsumexp: tl.tensor,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    bounds: tl.tensor, offsets: tl.tensor, tiles: int,
    scale: float, window: int, slopes: tl.tensor, seeds: tl.tensor, site: tl.int64, threshold: int, gain: float,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CAUSAL: tl.constexpr,
    SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    tile, start, length, offset = _locate(bounds, offsets, tiles)
    head, first = tl.program_id(1), (tiles - 1 - tile) * OWN  # The tiles with the most keys start first.
    if first >= length:
        return
    rows, kv = first + tl.arange(0, OWN), head // GROUP * SIZE
    q, q_rest = _load(query + head * SIZE, QUERY_STRIDE, start + first, length - first, OWN, SIZE, MAIN, REST)
    if seeds is not None:
        states = _states(seeds + start + rows, rows < length, site, head)
    total, total_rest = tl.zeros(q.shape, tl.float32), tl.zeros(q_rest.shape, tl.float32)
    top = tl.full((OWN,), -1e30, tl.float32)  # Finite: a row's keys may all be masked in an iteration.
    mass = tl.zeros((OWN,), tl.float32)
    begin, end = _key_range(first, length, window, OWN, CAUSAL)
    for at in range(begin, end, STEP):
        keys = at + tl.arange(0, STEP)[None, :]
        k, k_rest = _load(key + kv, KEY_STRIDE, start + at, length - at, STEP, SIZE, MAIN, REST)
        v, v_rest = _load(value + kv, VALUE_STRIDE, start + at, length - at, STEP, SIZE, MAIN, REST)
        products = _products(q, q_rest, k, k_rest, REST)
        scores = _scores(products, rows[:, None], keys, length, scale, window, slopes, head, CAUSAL)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, mass = new_top, mass * shrink + tl.sum(weights, 1)
        if seeds is not None:
            weights = tl.where(is_kept(states[:, None], offset + keys, threshold), weights, 0.0)
        total, total_rest = total * shrink[:, None], total_rest * shrink[:, None]
        total, total_rest = _add_weighted(total, total_rest, weights, v, v_rest, REST)
    mass = tl.where(rows < length, mass, 1.0)
    tl.store(logsumexp + (start + rows) * HEADS + head, top + tl.log2(mass), rows < length)
    factor = gain / mass[:, None]
    _store(output + head * SIZE, HEADS * SIZE, start + first, length - first, total, total_rest, factor, SIZE, REST)


@triton.jit(do_not_specialize=_VARYING)
def _query_grads(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, grad_output: tl.tensor, logsumexp: tl.tensor, means: tl.tensor,
    output: tl.tensor, grad_query: tl.tensor,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    bounds: tl.tensor, offsets: tl.tensor, tiles: int,
    scale: float, window: int, slopes: tl.tensor, seeds: tl.tensor, site: tl.int64, threshold: int, gain: float,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CAUSAL: tl.constexpr,
    SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """It also fills `means`: for each query, the weighted mean of its weights' gradients."""
    tile, start, length, offset = _locate(bounds, offsets, tiles)
    head, first = tl.program_id(1), (tiles - 1 - tile) * OWN
    if first >= length:
        return
    rows, kv, token, count = first + tl.arange(0, OWN), head // GROUP * SIZE, start + first, length - first
    q, q_rest = _load(query + head * SIZE, QUERY_STRIDE, token, count, OWN, SIZE, MAIN, REST)
    g, g_rest = _load(grad_output + head * SIZE, HEADS * SIZE, token, count, OWN, SIZE, MAIN, REST)
    o, o_rest = _load(output + head * SIZE, HEADS * SIZE, token, count, OWN, SIZE, MAIN, REST)
    mean = tl.sum(g.to(tl.float32) * o.to(tl.float32), 1)
    if REST:
        mean += tl.sum(g_rest.to(tl.float32) * o_rest.to(tl.float32), 1)
    tl.store(means + (start + rows) * HEADS + head, mean, rows < length)
    log_mass = tl.load(logsumexp + (start + rows) * HEADS + head, rows < length, other=0.0)
    if seeds is not None:
        states = _states(seeds + start + rows, rows < length, site, head)
    total, total_rest = tl.zeros(q.shape, tl.float32), tl.zeros(q_rest.shape, tl.float32)
    begin, end = _key_range(first, length, window, OWN, CAUSAL)
    for at in range(begin, end, STEP):
        keys = at + tl.arange(0, STEP)[None, :]
        k, k_rest = _load(key + kv, KEY_STRIDE, start + at, length - at, STEP, SIZE, MAIN, REST)
        v, v_rest = _load(value + kv, VALUE_STRIDE, start + at, length - at, STEP, SIZE, MAIN, REST)
        products = _products(q, q_rest, k, k_rest, REST)
        scores = _scores(products, rows[:, None], keys, length, scale, window, slopes, head, CAUSAL)
        grads = _products(g, g_rest, v, v_rest, REST)
        if seeds is not None:
            grads = tl.where(is_kept(states[:, None], offset + keys, threshold), grads * gain, 0.0)
        grads = tl.exp2(scores - log_mass[:, None]) * (grads - mean[:, None])
        total, total_rest = _add_weighted(total, total_rest, grads, k, k_rest, REST)
    _store(grad_query + head * SIZE, HEADS * SIZE, token, count, total, total_rest, scale, SIZE, REST)


@triton.jit(do_not_specialize=_VARYING)
def _key_grads(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, grad_output: tl.tensor, logsumexp: tl.tensor, means: tl.tensor,
    grad_key: tl.tensor, grad_value: tl.tensor,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    bounds: tl.tensor, offsets: tl.tensor, tiles: int,
    scale: float, window: int, slopes: tl.tensor, seeds: tl.tensor, site: tl.int64, threshold: int, gain: float,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CAUSAL: tl.constexpr,
    SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Its scores are transposed: [keys, queries]. It sums over the query heads of one KV head."""
    tile, start, length, offset = _locate(bounds, offsets, tiles)
    kv, first = tl.program_id(1) * SIZE, tile * OWN
    if first >= length:
        return
    keys, token, count = first + tl.arange(0, OWN)[:, None], start + first, length - first
    k, k_rest = _load(key + kv, KEY_STRIDE, token, count, OWN, SIZE, MAIN, REST)
    v, v_rest = _load(value + kv, VALUE_STRIDE, token, count, OWN, SIZE, MAIN, REST)
    of_k, of_k_rest = tl.zeros(k.shape, tl.float32), tl.zeros(k_rest.shape, tl.float32)
    of_v, of_v_rest = tl.zeros(k.shape, tl.float32), tl.zeros(k_rest.shape, tl.float32)
    begin = first if CAUSAL else 0
    steps = tl.cdiv(tl.minimum(first + OWN - 1 + window, length) - begin, STEP)
    for step in range(GROUP * steps):
        head, at = tl.program_id(1) * GROUP + step // steps, begin + step % steps * STEP
        rows = at + tl.arange(0, STEP)
        q, q_rest = _load(query + head * SIZE, QUERY_STRIDE, start + at, length - at, STEP, SIZE, MAIN, REST)
        g, g_rest = _load(grad_output + head * SIZE, HEADS * SIZE, start + at, length - at, STEP, SIZE, MAIN, REST)
        log_mass = tl.load(logsumexp + (start + rows) * HEADS + head, rows < length, other=0.0)
        mean = tl.load(means + (start + rows) * HEADS + head, rows < length, other=0.0)
        products = _products(k, k_rest, q, q_rest, REST)
        scores = _scores(products, rows[None, :], keys, length, scale, window, slopes, head, CAUSAL)
        weights = tl.exp2(scores - log_mass[None, :])
        dropped = weights
        if seeds is not None:
            states = _states(seeds + start + rows, rows < length, site, head)
            dropped = tl.where(is_kept(states[None, :], offset + keys, threshold), weights * gain, 0.0)
        of_v, of_v_rest = _add_weighted(of_v, of_v_rest, dropped, g, g_rest, REST)
        grads = dropped * _products(v, v_rest, g, g_rest, REST) - weights * mean[None, :]
        of_k, of_k_rest = _add_weighted(of_k, of_k_rest, grads, q, q_rest, REST)
    _store(grad_key + kv, HEADS // GROUP * SIZE, token, count, of_k, of_k_rest, scale, SIZE, REST)
    _store(grad_value + kv, HEADS // GROUP * SIZE, token, count, of_v, of_v_rest, 1.0, SIZE, REST)
