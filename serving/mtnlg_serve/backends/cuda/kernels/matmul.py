"""Matmuls that torch lacks: with int8 or int4 weights, and grouped by expert. They accumulate in fp32.

The weights are the left operand, which a tensor core takes from registers, where they are unpacked.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mtnlg.native.triton_common import BUSY_PROGRAMS, dot
from mtnlg_serve.backends.base import DEQUANTIZE_ABOVE_TOKENS, DEQUANTIZED_WEIGHTS
from mtnlg_serve.backends.cuda.kernels.packed_weights import GROUP, Matrix, dequantize, unpack

_MAX_SPLITS = 8
_TILES_TOGETHER = 8  # Neighbouring programs take these tiles of rows, and so share their weights in the L2 cache.


class ExpertRows(NamedTuple):
    """Which rows of the result each of this rank's experts computes. A row is a pair of a token and an expert."""

    pairs: torch.Tensor  # int32 [experts, tokens]. Only the first `counts` of an expert's are set.
    counts: torch.Tensor  # int32 [experts]
    total: int  # Of all ranks' pairs.
    usual: int  # How many an expert gets on average.


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # In stored elements.
    warps: int
    stages: int


def matmul(inputs: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
    """`inputs @ matrix.T + bias`, for a quantized matrix."""
    if len(inputs) > DEQUANTIZE_ABOVE_TOKENS:
        return _with_cublas(inputs, matrix, bias)
    tile = _choose_tile(len(inputs), inputs, matrix)
    return _launch(inputs, matrix, bias, tile, triton.cdiv(len(inputs), tile.rows), None)


def grouped_matmul(inputs: torch.Tensor, stacked: Matrix, rows: ExpertRows) -> torch.Tensor:
    """A row for each pair, from a row for each token or for each pair. Other ranks' pairs are left unwritten.

    The launch allows for the worst routing. Programs with no rows end at once, so an unused expert is never read.
    """
    tile, (experts, tokens) = _choose_tile(min(2 * rows.usual, len(inputs)), inputs, stacked), rows.pairs.shape
    tiles = min(experts * triton.cdiv(tokens, tile.rows), rows.total // tile.rows + experts, rows.total)
    return _launch(inputs, stacked, None, tile, tiles, rows)


def _with_cublas(inputs: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
    outputs, width = len(matrix.values), inputs.shape[1]
    result, most = inputs.new_empty(len(inputs), outputs), max(1, DEQUANTIZED_WEIGHTS // width // 256) * 256
    copy = inputs.new_empty(min(most, outputs), width)
    for first in range(0, outputs, most):
        weights, columns = dequantize(matrix, first, copy[: outputs - first]).T, slice(first, first + most)
        if bias is None:
            torch.mm(inputs, weights, out=result[:, columns])
        else:
            torch.addmm(bias[columns], inputs, weights, out=result[:, columns])
    return result


def _choose_tile(rows: int, inputs: torch.Tensor, matrix: Matrix) -> _Tile:
    """Few rows are memory-bound, and need many programs. Many rows need each weight unpacked less often."""
    if inputs.dtype == torch.float32:  # No tensor cores: a thread holds the whole depth of its operands.
        return _Tile(16, 64, 16, 4, 2)
    if rows <= 32:
        return _Tile(max(8, triton.next_power_of_2(rows)), 64, 64, 4, 4 if rows <= 16 else 3)
    depth = 32 if matrix.bits == 4 else 64 if matrix.bits is None or rows <= 64 else 32
    return _Tile(64, 128, depth, 8, 3) if rows <= 64 else _Tile(128, 128, depth, 8, 3)


def _launch(
    inputs: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, tile: _Tile, tiles: int, rows: ExpertRows | None
) -> torch.Tensor:
    experts, tokens = rows.pairs.shape if rows else (1, len(inputs))
    outputs, width = len(matrix.values) // experts, matrix.values.shape[1]
    result = inputs.new_empty(rows.total if rows else tokens, outputs)
    column_tiles, together = triton.cdiv(outputs, tile.columns), min(tiles, _TILES_TOGETHER)
    # Split-K, where the outputs alone would leave most of a GPU idle. A split has two iterations or more.
    idle = BUSY_PROGRAMS * 4 // tile.warps // (tiles * column_tiles)
    splits = max(1, min(idle, _MAX_SPLITS, width // (2 * tile.depth)))
    parts = inputs.new_empty(tiles * column_tiles * splits * (splits > 1), tile.columns, tile.rows, dtype=torch.float32)
    _matmul[together, column_tiles * splits, triton.cdiv(tiles, together)](
        inputs.contiguous(), matrix.values, matrix.scales, bias, result, parts, _arrivals(inputs.device),
        rows and rows.pairs, rows and rows.counts, tokens,
        INPUTS=inputs.shape[1], OUTPUTS=outputs, WIDTH=width, LEAD=matrix.lead, BITS=matrix.bits or 16,
        EXPERTS=experts, EXPERTS_BLOCK=triton.next_power_of_2(experts), REPEATS=len(result) // len(inputs),
        ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, SPLITS=splits, STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    return result


@cache
def _arrivals(device: torch.device) -> torch.Tensor:
    """How many splits of each tile have finished. Launches share it, since each leaves it zero."""
    return torch.zeros(BUSY_PROGRAMS, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    inputs: tl.tensor, values: tl.tensor, scales: tl.tensor, bias: tl.tensor, result: tl.tensor,
    parts: tl.tensor, arrivals: tl.tensor, pairs: tl.tensor, counts: tl.tensor, tokens: int,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, LEAD: tl.constexpr, BITS: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, REPEATS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    column_tile, split = tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    stored = tl.minimum(columns, OUTPUTS - 1).to(tl.int64)  # Repeating the last one is cheaper than a mask.
    if pairs is None:
        if tile * ROWS >= tokens:
            return
        rows = tile * ROWS + tl.arange(0, ROWS)[None, :]
        valid = rows < tokens
    else:
        experts = tl.arange(0, EXPERTS_BLOCK)
        tiles = (tl.load(counts + experts, experts < EXPERTS, other=0) + ROWS - 1) // ROWS
        is_before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(is_before.to(tl.int32), 0)
        if expert >= EXPERTS:
            return
        places = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)[None, :]
        valid = places < tl.load(counts + expert)
        rows = tl.load(pairs + expert * tokens + places, valid, other=0)
        stored += expert * OUTPUTS

    starts, depth = inputs + (rows // REPEATS).to(tl.int64) * INPUTS, tl.arange(0, DEPTH)
    STEPS: tl.constexpr = (WIDTH + DEPTH - 1) // DEPTH
    acc = tl.zeros((COLUMNS, ROWS), tl.float32)
    # With its own `num_stages`, a loop also loads ahead what feeds no matmul: the scales.
    for step in tl.range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS, num_stages=STAGES):
        at = step * DEPTH
        if WIDTH % DEPTH:
            words = tl.load(values + stored * WIDTH + at + depth[None, :], at + depth[None, :] < WIDTH, other=0.0)
        else:
            words = tl.load(values + stored * WIDTH + at + depth[None, :])
        for field in tl.static_range(16 // BITS):
            group = at // GROUP * (16 // BITS) + field
            # A remainder would hide from Triton that these are aligned.
            features = at + (group - at // GROUP) * GROUP - LEAD + depth[:, None]
            if LEAD or WIDTH * (16 // BITS) != INPUTS or WIDTH % DEPTH:
                x = tl.load(starts + features, valid & (features >= 0) & (features < INPUTS), other=0.0)
            else:
                x = tl.load(starts + features, valid, other=0.0)
            weights = unpack(words, field, BITS, x.dtype)
            if BITS == 4:
                scale = tl.load(scales + group * (EXPERTS * OUTPUTS) + stored)
                if ROWS <= 32:  # Scale whichever is smaller.
                    acc += dot(weights, x, tl.zeros((COLUMNS, ROWS), tl.float32)) * scale
                else:
                    acc = dot(weights * scale.to(weights.dtype), x, acc)
            else:
                acc = dot(weights, x, acc)

    if SPLITS > 1:  # The last split to finish adds them all, in order, so that the result repeats.
        number = tile * (tl.num_programs(1) // SPLITS) + column_tile
        own = parts + (number * SPLITS * COLUMNS + tl.arange(0, COLUMNS)[:, None]) * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(own + split * COLUMNS * ROWS, acc)
        tl.debug_barrier()  # One thread's atomic then publishes the stores of all.
        if tl.atomic_add(arrivals + number, 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.debug_barrier()
        tl.store(arrivals + number, 0)
        acc = tl.zeros((COLUMNS, ROWS), tl.float32)
        for other in tl.range(SPLITS, loop_unroll_factor=SPLITS if ROWS <= 16 else 1):
            acc += tl.load(own + other * COLUMNS * ROWS, cache_modifier=".cg")
    if BITS == 8:
        acc *= tl.load(scales + stored)
    if bias is not None:
        acc += tl.load(bias + stored).to(tl.float32)
    tl.store(result + rows.to(tl.int64) * OUTPUTS + columns, acc, valid & (columns < OUTPUTS))
