"""A matrix that another tool stored quantized, read by box as if it were a tensor of fp32."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from mtnlg.parallel import regions
from mtnlg.parallel.regions import Region
from mtnlg.weights.safetensors_io import StoredTensor, damaged, row_major_strides
from mtnlg.weights.schemes import INT4_GROUP, SCALES, VALUES, Quantization, Scheme

_TILE_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class QuantizedParts:
    """The tensors of one matrix. Each has a first axis for stacked experts, of size 1 for a plain matrix."""

    scheme: Scheme
    shape: tuple[int, int, int]
    values: StoredTensor  # In int32, several to a word along the inputs.
    scales: StoredTensor
    zero_points: StoredTensor | None  # In int32, several to a word along the outputs.
    group_index: StoredTensor | None  # [experts, 1, inputs]

    def read(self, state: str, expert: int, rows: range, columns: range) -> torch.Tensor:
        """SCALES has the scale of each weight."""
        if state == VALUES:
            return self._unpacked(self.values, expert, (rows, columns), axis=1)
        block_rows, block_columns = (
            size or whole for size, whole in zip(self.scheme.block, self.shape[1:], strict=True)
        )
        by_row = torch.arange(rows.start, rows.stop) // block_rows
        by_column = torch.arange(columns.start, columns.stop, columns.step) // block_columns
        if self.group_index:
            by_column = _read(self.group_index, expert, (range(1), columns))[0].long()
            if by_column.min() < 0 or by_column.max() >= self.scales.shape[2]:
                raise damaged(self.group_index.path, f"{self.group_index.key} names a group that has no scale")
        box = tuple(range(int(blocks.min()), int(blocks.max()) + 1) for blocks in (by_row, by_column))

        def spread(blocks: torch.Tensor) -> torch.Tensor:
            return blocks.float().index_select(1, by_column - box[1].start).index_select(0, by_row - box[0].start)

        scales = spread(_read(self.scales, expert, box))
        if state == SCALES:
            return scales
        values = self.read(VALUES, expert, rows, columns).float()
        if self.zero_points:
            values -= spread(self._unpacked(self.zero_points, expert, box, axis=0))
        return values.mul_(scales)

    def _unpacked(self, stored: StoredTensor, expert: int, box: Region, axis: int) -> torch.Tensor:
        """A packed number is unsigned, with half of its range added. A word's lowest bits come first."""
        if stored.dtype != torch.int32:
            return _read(stored, expert, box)
        bits, wanted = 4 if self.scheme.type == "int4" else 8, box[axis]
        words = range(wanted.start * bits // 32, -(-wanted.stop * bits // 32))
        packed = _read(stored, expert, regions.with_axis(box, axis, words)).movedim(axis, 1)
        unsigned = packed.flatten().view(torch.uint8).view(len(packed), -1)
        if bits == 4:
            unsigned = torch.stack([unsigned & 15, unsigned >> 4], dim=2).flatten(1)
        numbers = (unsigned - (1 << bits - 1)).view(torch.int8)
        return numbers.narrow(1, wanted.start - words.start * 32 // bits, len(wanted)).movedim(1, axis)


def _read(stored: StoredTensor, expert: int, box: Region) -> torch.Tensor:
    return stored.read((range(expert, expert + 1), *box))[0]


@dataclass(frozen=True, kw_only=True)
class QuantizedTensor(StoredTensor):
    """Its offset and strides are those of the dequantized matrix, so every view of a stored tensor works on it."""

    parts: QuantizedParts

    @classmethod
    def of(cls, key: str, shape: tuple[int, ...], parts: QuantizedParts) -> QuantizedTensor:
        place = 0, 4 * math.prod(shape), row_major_strides(shape)
        return cls(parts.values.path, key, "F32", shape, *place, parts.values.record, parts=parts)

    @property
    def exact_in(self) -> Quantization | None:
        return None if self.parts.group_index or self.strides[-1] != 1 else self.parts.scheme.exact_in

    def read_into(self, region: Region, out: torch.Tensor) -> None:
        if self.strides[-1] != 1:
            return self.transposed().read_into(region[::-1], out.T)
        for place, expert, rows, columns in self._tiles(region):
            out[place] = self.parts.read("weight", expert, rows, columns)

    def read_state_into(self, state: str, region: Region, out: torch.Tensor) -> None:
        """VALUES or SCALES as our own kind, `exact_in`, has them. The columns of SCALES are its groups."""
        if state == SCALES:  # The first input of each.
            region = (region[0], range(0, self.shape[1], INT4_GROUP)[region[1].start : region[1].stop])
        for place, expert, rows, columns in self._tiles(region):
            out[place] = self.parts.read(state, expert, rows, columns)

    def _tiles(self, region: Region) -> Iterator[tuple[slice, int, range, range]]:
        """A few rows at a time, of one expert: their place in `region`, and in the stored matrix."""
        _, height, width = self.parts.shape
        assert self.shape[0] == 1 or self.strides[0] == width, "a view may not skip rows"
        first, column = divmod(self.view(region).offset // 4, width)
        columns, done = range(column, width, region[1].step)[: len(region[1])], 0
        while done < len(region[0]):
            expert, row = divmod(first + done, height)
            count = min(len(region[0]) - done, height - row, max(1, _TILE_ELEMENTS // (columns.stop - column)))
            yield slice(done, done + count), expert, range(row, row + count), columns
            done += count
