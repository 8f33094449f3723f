"""Weights whose layers' matrices can also be read as quantized values and scales, as a GPU server would round them."""

from __future__ import annotations

import torch

from mtnlg.parallel import regions
from mtnlg.parallel.regions import Region
from mtnlg.parallel.sharding import ParamSpec
from mtnlg.weights.base import CHUNK_ELEMENTS, Weights
from mtnlg.weights.quantization import check_finite, needed_for, rounded, scales_for
from mtnlg.weights.schemes import INT4_GROUP, SCALES, VALUES, Quantization


class RoundedWeights(Weights):
    """A matrix that `source` stores as `kind` is not rounded again."""

    def __init__(self, source: Weights, kind: Quantization) -> None:
        super().__init__(source.config)
        self._source, self._kind = source, kind
        self._row_scales: dict[str, torch.Tensor] = {}

    def _dtype(self, entry: ParamSpec, state: str) -> torch.dtype:
        return self._source.dtype(entry.name, state)

    def _fill(self, entry: ParamSpec, state: str, region: Region, out: torch.Tensor) -> None:
        if state not in (VALUES, SCALES) or self._source.stored_as(entry.name) == self._kind:
            self._source._fill(entry, state, region, out)
        elif self._kind == "int8" and entry.axis == 1:
            self._fill_split_rows(entry, state, region, out)
        else:
            self._round(entry, state, region, out)

    def _round(self, entry: ParamSpec, state: str, region: Region, out: torch.Tensor) -> None:
        columns = region[1] if state == VALUES else range(region[1].start * INT4_GROUP, region[1].stop * INT4_GROUP)
        box = (region[0], needed_for(columns, entry.shape[1], self._kind))
        for chunk in regions.row_chunks(box, CHUNK_ELEMENTS):
            exact = self._source.read(entry.name, chunk).float()
            found = scales_for(exact, self._kind)
            check_finite(entry.name, found.isfinite().all())
            if state == VALUES:
                found = rounded(exact, found, self._kind).narrow(1, columns.start - box[1].start, len(columns))
            out[regions.index(regions.relative(chunk, box))[0]] = found

    def _fill_split_rows(self, entry: ParamSpec, state: str, region: Region, out: torch.Tensor) -> None:
        """Their scales are kept, so that each strip of columns need not read whole rows."""
        if entry.name not in self._row_scales:
            self._round(entry, SCALES, (range(entry.shape[0]), range(1)), found := torch.empty(entry.shape[0], 1))
            self._row_scales[entry.name] = found
        scales = self._row_scales[entry.name]
        for chunk in regions.row_chunks(region, CHUNK_ELEMENTS):
            found = scales[chunk[0].start : chunk[0].stop]
            if state == VALUES:
                found = rounded(self._source.read(entry.name, chunk).float(), found, self._kind)
            out[regions.index(regions.relative(chunk, region))] = found
