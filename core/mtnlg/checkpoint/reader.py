"""Reads any box of any tensor from a checkpoint of any layout, by intersecting it with the stored slices."""

from __future__ import annotations

from pathlib import Path

import torch

from mtnlg.checkpoint.manifest import Slice, read_manifest
from mtnlg.errors import MtnlgError
from mtnlg.parallel import regions
from mtnlg.parallel.layout import split_range
from mtnlg.parallel.regions import Region
from mtnlg.parallel.sharding import ParamSpec
from mtnlg.weights.base import CHUNK_ELEMENTS, WEIGHT, Weights
from mtnlg.weights.quantization import unpack_int4
from mtnlg.weights.safetensors_io import CHECKSUM_BLOCK_BYTES, DTYPES, StoredTensor, read_header
from mtnlg.weights.schemes import INT4_GROUP, SCALES, VALUES, Quantization, groups_of


class Checkpoint(Weights):
    """Each 16 MiB of a slice is verified against its checksum before any value in it is returned."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        super().__init__(self.manifest.model)
        self.states = self.manifest.states
        self._slices = self.manifest.by_tensor()
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        self._verified: set[tuple[str, int]] = set()

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Check every stored byte, or only part number `part` of `parts`."""
        mine = split_range(len(self.manifest.slices), parts, part)
        for item in self.manifest.slices[mine.start : mine.stop]:
            self._checked(item, range(len(item.region[0])))

    def stored_as(self, name: str) -> Quantization | None:
        return self.manifest.quantize if self.table[name].quantized else None

    def _dtype(self, entry: ParamSpec, state: str) -> torch.dtype:
        return torch.float32 if self.stored_as(entry.name) else DTYPES[self._slices[entry.name, state][0].dtype]

    def _fill(self, entry: ParamSpec, state: str, region: Region, out: torch.Tensor) -> None:
        if state == WEIGHT and (kind := self.stored_as(entry.name)):
            return self._dequantize(entry.name, kind, region, out)
        for item in self._slices[entry.name, state]:
            if common := regions.intersect(item.region, region):
                inside = regions.relative(common, item.region)
                stored, target = self._checked(item, inside[0]), out[regions.index(regions.relative(common, region))]
                if item.dtype == "I4":
                    rows, columns = inside
                    packed = stored.read((rows, range(columns.start // 2, -(-columns.stop // 2))))
                    target.copy_(unpack_int4(packed).narrow(1, columns.start % 2, len(columns)))
                else:
                    stored.read_into(inside, target)

    def _dequantize(self, name: str, kind: Quantization, region: Region, out: torch.Tensor) -> None:
        for rows, columns in regions.row_chunks(region, CHUNK_ELEMENTS):
            scales = self.read(name, (rows, groups_of(columns, kind)), SCALES)
            if kind == "int4":
                scales = scales.repeat_interleave(INT4_GROUP, 1).narrow(1, columns.start % INT4_GROUP, len(columns))
            target = out.narrow(0, rows.start - region[0].start, len(rows))
            target.copy_(self.read(name, (rows, columns), VALUES)).mul_(scales)

    def _checked(self, item: Slice, rows: range) -> StoredTensor:
        if item.file not in self._headers:
            if not (self.folder / item.file).is_file():
                raise self._damaged(item, "is lost, because the file is missing")
            self._headers[item.file] = read_header(self.folder / item.file)
        stored = self._headers[item.file].get(item.key)
        if stored is None or (stored.dtype_name, stored.shape) != item.in_file:
            raise self._damaged(item, "is not in the file as the manifest describes it")
        row_bytes = stored.size // stored.shape[0]
        first_byte, last_byte = rows.start * row_bytes, rows.stop * row_bytes - 1
        for block in range(first_byte // CHECKSUM_BLOCK_BYTES, last_byte // CHECKSUM_BLOCK_BYTES + 1):
            if (item.key, block) not in self._verified:
                if item.checksums[block : block + 1] != (stored.checksum(block),):
                    raise self._damaged(item, "fails its checksum")
                self._verified.add((item.key, block))
        return stored.raw()

    def _damaged(self, item: Slice, reason: str) -> MtnlgError:
        return MtnlgError(
            f"{self.folder / item.file}: the {item.state} of {item.name}{regions.label(item.region)} {reason}. "
            "Use another checkpoint, or copy this one again."
        )
