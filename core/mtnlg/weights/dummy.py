"""Random weights of any size at the speed of a copy, for checks and timings on a host that has no model."""

from __future__ import annotations

import zlib

import torch

from mtnlg.parallel import regions
from mtnlg.parallel.regions import Region
from mtnlg.parallel.sharding import ParamSpec, shard_of
from mtnlg.weights.base import WEIGHT, Weights

_ROW_SHIFT = 7
_VECTOR_STD = 0.05  # Biases and norms get noise too, so that a kernel which drops one is caught.


class DummyWeights(Weights):
    """A matrix's rows are overlapping windows on one short run of noise, so any box of it is a view of that run."""

    _last: tuple[ParamSpec, torch.Tensor] | None = None

    def _dtype(self, entry: ParamSpec, state: str) -> torch.dtype:
        return torch.bfloat16

    def _fill(self, entry: ParamSpec, state: str, region: Region, out: torch.Tensor) -> None:
        """`out` may be on any device. Only the noise that it shows is sent there."""
        strides = (_ROW_SHIFT, 1)[-len(entry.shape) :]
        first = sum(axis.start * stride for axis, stride in zip(region, strides, strict=True))
        last = sum((axis.stop - 1) * stride for axis, stride in zip(region, strides, strict=True))
        if out.numel():
            out.copy_(self._noise(entry, strides)[first : last + 1].to(out.device).as_strided(out.shape, strides))

    @torch.no_grad()
    def read_shard(self, name: str, tp: int, rank: int, out: torch.Tensor, state: str = WEIGHT) -> None:
        for item in shard_of(self.config, self.table[name], tp, rank).slices:
            self._fill(self._stored(name), state, item.region, out[regions.index(item.local)])

    def _noise(self, entry: ParamSpec, strides: tuple[int, ...]) -> torch.Tensor:
        if not self._last or self._last[0] != entry:
            generator = torch.Generator().manual_seed(zlib.crc32(entry.name.encode()))
            count = sum(size * stride for size, stride in zip(entry.shape, strides, strict=True))
            noise = torch.empty(count).normal_(entry.init_mean, entry.init_std or _VECTOR_STD, generator=generator)
            self._last = entry, noise.bfloat16()
        return self._last[1]
