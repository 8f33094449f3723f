"""Weight-only quantized matmul (int8, int4 or floating-point weights), accumulated in fp32."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

from mtnlg.weights.quantization import INT4_GROUP, QuantizedShard
from mtnlg_serve.backends.cuda.kernels.common import dot

_RUN = 2 * INT4_GROUP  # Quantized rows are padded to whole runs. A byte of int4 has a weight of each group of a run.


class Matrix(NamedTuple):
    values: torch.Tensor  # [outputs, width]: floats, int8, or pairs of int4 (plus 8) as uint8.
    scales: torch.Tensor | None = None  # fp32 [groups, outputs].
    lead: int = 0  # Columns before the first input's.


def pack(shard: QuantizedShard, device: torch.device) -> Matrix:
    """Quantize a few rows at a time, so that the matrix never exists in floating point."""
    runs, int4 = triton.cdiv(shard.width, _RUN), shard.kind == "int4"
    width, kind = (runs * INT4_GROUP, torch.uint8) if int4 else (runs * _RUN, torch.int8)
    values = torch.empty(shard.outputs, width, dtype=kind, device=device)
    scales = torch.zeros(2 * runs if int4 else 1, shard.outputs, dtype=torch.float32, device=device)
    for chunk in shard.chunks(device):
        rows, padded = slice(chunk.rows.start, chunk.rows.stop), functional.pad(chunk.values, (0, -shard.width % _RUN))
        if int4:
            low, high = (padded + 8).view(torch.uint8).unflatten(1, (runs, 2, INT4_GROUP)).unbind(2)
            padded = (low | high << 4).flatten(1)
        values[rows], scales[: shard.groups, rows] = padded, chunk.scales.T
    return Matrix(values, scales, shard.lead)


def matmul(inputs: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """`inputs @ matrix.T + bias`, in `dtype`."""
    inputs, (outputs, width) = inputs.contiguous(), matrix.values.shape
    tokens, narrow = len(inputs), inputs.element_size() == 2
    result = inputs.new_empty(tokens, outputs, dtype=dtype)
    # Small batches are memory-bound and need many programs. Large ones need each weight unpacked less often.
    rows, columns = (16, 32) if tokens <= 16 or not narrow else (64, 64) if tokens <= 128 else (128, 64)
    _matmul[triton.cdiv(tokens, rows), triton.cdiv(outputs, columns)](
        inputs, matrix.values, matrix.scales, bias, result, tokens,
        INPUTS=inputs.shape[1], OUTPUTS=outputs, WIDTH=width, LEAD=matrix.lead, ROWS=rows, COLUMNS=columns,
        DEPTH=_RUN if matrix.values.dtype == torch.int8 and rows < 128 else INT4_GROUP,
        num_warps=4, num_stages={16: 4, 64: 3, 128: 2}[rows],
    )  # fmt: skip
    return result


@triton.jit
def _load_inputs(starts: tl.tensor, valid: tl.tensor, columns: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    return tl.load(starts + columns[None, :], valid & ((columns >= 0) & (columns < INPUTS))[None, :], other=0.0)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    inputs: tl.tensor, values: tl.tensor, scales: tl.tensor, bias: tl.tensor, result: tl.tensor, tokens: int,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, LEAD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    row_mask, column_mask, depth = rows < tokens, columns < OUTPUTS, tl.arange(0, DEPTH)
    starts = inputs + rows * INPUTS
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, WIDTH, DEPTH):
        k_offsets = (at + depth)[:, None]
        stored = tl.load(values + columns * WIDTH + k_offsets, column_mask & (k_offsets < WIDTH), other=0)
        if values.dtype.element_ty == tl.uint8:
            for half in tl.static_range(2):
                group = at // DEPTH * 2 + half
                x = _load_inputs(starts, row_mask, group * DEPTH + depth - LEAD, INPUTS)
                weights = (((stored >> 4 * half) & 15).to(tl.float32) - 8).to(x.dtype)
                scale = tl.load(scales + group * OUTPUTS + columns, column_mask, other=0.0)
                acc += dot(x, weights, tl.zeros((ROWS, COLUMNS), tl.float32)) * scale
        else:
            x = _load_inputs(starts, row_mask, at + depth, INPUTS)
            if values.dtype.element_ty == tl.int8:
                stored = stored.to(tl.float32).to(x.dtype)
            acc = dot(x, stored, acc)
    if values.dtype.element_ty == tl.int8:
        acc *= tl.load(scales + columns, column_mask, other=0.0)
    if bias is not None:
        acc += tl.load(bias + columns, column_mask, other=0.0).to(tl.float32)
    tl.store(result + rows * OUTPUTS + columns, acc, row_mask & column_mask)
