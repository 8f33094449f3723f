"""Symmetric weight-only quantization for GPUs. Scales belong to the whole logical matrix, so no layout changes them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn import functional

from mtnlg.errors import MtnlgError
from mtnlg.parallel import regions
from mtnlg.parallel.sharding import shard_of
from mtnlg.weights.base import CHUNK_ELEMENTS, Weights

Quantization = Literal["int8", "int4"]
INT4_GROUP = 64  # Inputs that share a scale.


@dataclass(frozen=True)
class QuantizedRows:
    """Some rows of a shard, which are `values * scales`."""

    rows: range  # Within the shard.
    values: torch.Tensor  # int8 [rows, width]; from -8 to 7 for int4.
    scales: torch.Tensor  # fp32 [rows, groups]; int8 has one group.


class QuantizedShard:
    """One tensor rank's shard of a matrix [out, in], read a few rows at a time.

    An int4 shard is widened with zeros to whole groups of the logical matrix: its own inputs start at `lead`.
    """

    def __init__(self, weights: Weights, name: str, tp: int, rank: int, kind: Quantization) -> None:
        self._weights, self._name, self.kind = weights, name, kind
        shard = shard_of(weights.config, weights.table[name], tp, rank)
        self._slices, (self.outputs, self.inputs) = shard.slices, shard.shape
        self._columns, self._all_inputs = shard.slices[0].region[1], weights.table[name].shape[1]
        self.lead = self._columns.start % INT4_GROUP if kind == "int4" else 0
        self.groups = -(-(self.lead + self.inputs) // INT4_GROUP) if kind == "int4" else 1
        self.width = self.groups * INT4_GROUP if kind == "int4" else self.inputs

    def chunks(self, device: torch.device | str = "cpu") -> Iterator[QuantizedRows]:
        """Every row in order, computed on `device`."""
        first = self._columns.start - self.lead
        read = (
            range(first, min(first + self.width, self._all_inputs)) if self.kind == "int4" else range(self._all_inputs)
        )
        for shard_slice in self._slices:
            for region in regions.row_chunks((shard_slice.region[0], read), CHUNK_ELEMENTS):
                exact = self._weights.read(self._name, region).to(device).float()
                if not exact.isfinite().all():
                    raise MtnlgError(
                        f"{self._name} holds NaN or infinity, so it cannot be quantized. Use an earlier checkpoint."
                    )
                rows = regions.shifted(region[0], shard_slice.local[0].start - shard_slice.region[0].start)
                yield QuantizedRows(rows, *(self._int4(exact) if self.kind == "int4" else self._int8(exact)))

    def _int8(self, exact: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scales = _positive(_divide(exact.abs().amax(1, keepdim=True), 127))
        local = exact[:, self._columns.start : self._columns.stop]
        return (local / scales).round_().clamp_(-127, 127).to(torch.int8), scales

    def _int4(self, exact: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        grouped = functional.pad(exact, (0, self.width - exact.shape[1])).unflatten(1, (-1, INT4_GROUP))
        scales = _positive(torch.maximum(_divide(grouped.amax(2, keepdim=True), 7), grouped.amin(2, keepdim=True) / -8))
        values = (grouped / scales).round_().clamp_(-8, 7).to(torch.int8).flatten(1)
        values[:, : self.lead] = 0
        values[:, self.lead + self.inputs :] = 0
        return values, scales[:, :, 0]


def _divide(peaks: torch.Tensor, steps: int) -> torch.Tensor:
    """Bit-identical on any device. A GPU would multiply by a Python scalar's reciprocal, and round ties differently."""
    return peaks / torch.full_like(peaks, steps)


def _positive(scales: torch.Tensor) -> torch.Tensor:
    """TensorRT wants scales above 0, also once they are rounded to fp16."""
    return scales.clamp(min=2**-24)
