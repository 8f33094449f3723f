"""Dropout in one kernel, with the masks that layers/dropout.py defines."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mtnlg_train.layers.dropout import COLUMN_STEP, FIRST_FACTOR, SECOND_FACTOR, Mask

_COLUMN_STEP, _FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, (COLUMN_STEP, FIRST_FACTOR, SECOND_FACTOR))
_ROWS, _COLUMNS = 8, 256


def dropout(values: torch.Tensor, mask: Mask) -> torch.Tensor:
    """`mask.apply`, for contiguous values."""
    result, rows, width = torch.empty_like(values), mask.seeds.numel(), values.shape[-1]
    _dropout[triton.cdiv(rows, _ROWS), triton.cdiv(width, _COLUMNS)](
        values, result, mask.seeds, rows, width, mask.site, mask.threshold, mask.gain, _ROWS, _COLUMNS
    )
    return result


@triton.jit
def is_kept(states: tl.tensor, columns: tl.tensor, threshold: int) -> tl.tensor:
    """`states` are the rows' seeds plus the site. They are broadcast against `columns`."""
    bits = (states.to(tl.int32) + columns * _COLUMN_STEP).to(tl.uint32)
    bits = (bits ^ (bits >> 16) ^ (states >> 32).to(tl.uint32)) * _FIRST_FACTOR
    bits = (bits ^ (bits >> 15)) * _SECOND_FACTOR
    return bits.to(tl.int32) >= threshold


@triton.jit(do_not_specialize=["row_count", "site", "threshold"])
def _dropout(
    values: tl.tensor, result: tl.tensor, seeds: tl.tensor, row_count: int, width: int,
    site: tl.int64, threshold: int, gain: float, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * width + columns, (rows < row_count) & (columns < width)
    kept = is_kept(tl.load(seeds + rows, rows < row_count) + site, columns, threshold)
    tl.store(result + at, tl.load(values + at, inside).to(tl.float32) * tl.where(kept, gain, 0.0), inside)
