"""Weights with biases of zeros added, which change no result."""

from __future__ import annotations

import torch

from mtnlg.config import ModelConfig
from mtnlg.parallel.regions import Region
from mtnlg.parallel.sharding import ParamSpec
from mtnlg.weights.base import WEIGHT, Weights


class WithZeroBiases(Weights):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        """`config` is that of `weights`, with more biases."""
        super().__init__(config)
        self._weights = weights

    def _dtype(self, entry: ParamSpec, state: str) -> torch.dtype:
        added = entry.name not in self._weights.table
        return self._weights.dtype(entry.name.removesuffix("bias") + WEIGHT if added else entry.name, state)

    def _fill(self, entry: ParamSpec, state: str, region: Region, out: torch.Tensor) -> None:
        if entry.name in self._weights.table:
            self._weights._fill(entry, state, region, out)
        else:
            out.zero_()
