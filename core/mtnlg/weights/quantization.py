"""Symmetric weight-only quantization for GPUs. Scales belong to the whole logical matrix, so no layout changes them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional

from mtnlg.errors import MtnlgError
from mtnlg.parallel import regions
from mtnlg.parallel.groups import TensorGroup
from mtnlg.parallel.regions import Region
from mtnlg.parallel.sharding import shard_of
from mtnlg.weights.base import CHUNK_ELEMENTS, WEIGHT, Weights
from mtnlg.weights.schemes import INT4_GROUP, SCALES, VALUES, Quantization, groups_of
from mtnlg.weights.scratch import Scratch


@dataclass(frozen=True)
class QuantizedRows:
    """Some rows of a shard, which are `values * scales`."""

    rows: range  # Within the shard.
    values: torch.Tensor  # int8 [rows, width]; from -8 to 7 for int4.
    scales: torch.Tensor  # fp32 [rows, groups]; int8 has one group.


class QuantizedShard:
    """One tensor rank's shard of a matrix [out, in], read a few rows at a time. If it is stored so, it is not rounded.

    An int4 shard is widened with zeros to whole groups of the logical matrix: its own inputs start at `lead`.
    """

    def __init__(self, weights: Weights, name: str, tp: int, rank: int, kind: Quantization) -> None:
        self._weights, self._name, self._tp, self.kind = weights, name, tp, kind
        shard = shard_of(weights.config, weights.table[name], tp, rank)
        self._slices, (self.outputs, self.inputs) = shard.slices, shard.shape
        self._columns, self._all_inputs = shard.slices[0].region[1], weights.table[name].shape[1]
        self.lead = self._columns.start % INT4_GROUP if kind == "int4" else 0
        self.groups = len(groups_of(self._columns, kind))
        self.width = self.groups * INT4_GROUP if kind == "int4" else self.inputs

    def chunks(self, device: torch.device | str = "cpu", group: TensorGroup | None = None) -> Iterator[QuantizedRows]:
        """Every row in order, computed on `device`.

        An int8 scale depends on a whole row. With `group`, whose ranks must all call this, they find it together on
        `device`, and each reads only its own columns.
        """
        stored, columns = self._weights.stored_as(self._name) == self.kind, self._columns
        is_split, finite = self.inputs < self._all_inputs, torch.ones((), dtype=torch.bool, device=device)
        read = (
            columns if stored or (group and self.kind == "int8") else needed_for(columns, self._all_inputs, self.kind)
        )
        own = slice(columns.start - read.start, columns.stop - read.start)
        step = max(
            1, CHUNK_ELEMENTS // (-(-self._all_inputs // self._tp) if is_split else self.inputs)
        )  # On all ranks.
        for shard_slice in self._slices:
            for start in range(0, len(shard_slice.local[0]), step):
                rows = shard_slice.region[0][start : start + step]
                if stored:
                    values = self._upload(VALUES, (rows, read), device)
                    scales = self._upload(SCALES, (rows, groups_of(read, self.kind)), device)
                else:
                    exact = self._upload(WEIGHT, (rows, read), device).float()
                    scales = scales_for(exact, self.kind)
                finite &= scales.isfinite().all()
                if not stored:
                    if group and is_split and self.kind == "int8":
                        group.all_reduce(scales, "max")
                    values = rounded(exact, scales, self.kind)
                padded = functional.pad(values[:, own], (self.lead, self.width - self.lead - self.inputs))
                yield QuantizedRows(shard_slice.local[0][start : start + step], padded, scales)
        check_finite(self._name, finite)  # Only now, since it waits for the device.

    def _upload(self, state: str, region: Region, device: torch.device | str) -> torch.Tensor:
        """From pinned memory, so that the next chunk is read while this one is copied and rounded."""
        size = regions.volume(region) * self._weights.dtype(self._name, state).itemsize
        scratch = Scratch(size, pinned=torch.device(device).type == "cuda")
        return self._weights.read(self._name, region, state, scratch).to(device, non_blocking=True)


def needed_for(columns: range, inputs: int, kind: Quantization) -> range:
    """Those of a matrix's `inputs` that share a scale with any of `columns`."""
    groups = groups_of(columns, kind)
    return range(inputs)[groups.start * INT4_GROUP : groups.stop * INT4_GROUP] if kind == "int4" else range(inputs)


def scales_for(exact: torch.Tensor, kind: Quantization) -> torch.Tensor:
    """From fp32 rows that start a group. They are above 0, as TensorRT wants, also once they are rounded to fp16."""
    if kind == "int8":
        return _divide(exact.abs().amax(1, keepdim=True), 127).clamp_(min=2**-24)
    lowest, highest = _grouped(exact).aminmax(dim=2)
    return torch.maximum(_divide(highest, 7), lowest / -8).clamp_(min=2**-24)


def rounded(exact: torch.Tensor, scales: torch.Tensor, kind: Quantization) -> torch.Tensor:
    if kind == "int8":
        return (exact / scales).round_().clamp_(-127, 127).to(torch.int8)
    return (_grouped(exact) / scales[:, :, None]).round_().clamp_(-8, 7).to(torch.int8).flatten(1)[:, : exact.shape[1]]


def check_finite(name: str, finite: torch.Tensor) -> None:
    if not finite:
        raise MtnlgError(f"{name} holds NaN or infinity, so it cannot be quantized. Use an earlier checkpoint.")


def pack_int4(values: torch.Tensor) -> torch.Tensor:
    """As in ONNX: two's complement, two to a byte, the first in the low half."""
    even = functional.pad(values, (0, values.shape[1] % 2))
    return ((even[:, ::2] & 15) | (even[:, 1::2] << 4)).view(torch.uint8)


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    signed = packed.view(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], dim=2).flatten(1)


def _grouped(exact: torch.Tensor) -> torch.Tensor:
    return functional.pad(exact, (0, -exact.shape[1] % INT4_GROUP)).unflatten(1, (-1, INT4_GROUP))


def _divide(peaks: torch.Tensor, steps: int) -> torch.Tensor:
    """Bit-identical on any device. A GPU would multiply by a Python scalar's reciprocal, and round ties differently."""
    return peaks / torch.full_like(peaks, steps)
