"""A step's logits, reduced on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch

from mtnlg.utils.transfers import upload
from mtnlg_serve.backends.base import MassQuery, MassResult, SampleOptions, SampleQuery, SampleResult
from mtnlg_serve.backends.cuda.kernels.sampling import find_best, find_mass


class CudaLogits:
    def __init__(self, values: torch.Tensor, ids: range) -> None:
        self.values, self._ids = values, ids

    def with_values(self, values: torch.Tensor, ids: range) -> CudaLogits:
        return CudaLogits(values, ids)

    def start_sampling(
        self,
        rows: Sequence[int],
        keys: Sequence[int],
        options: Sequence[SampleOptions],
        floors: Sequence[float] | float = -math.inf,
    ) -> torch.Tensor:
        queries = np.empty((len(rows), 8))
        queries[:, 0], queries[:, 1] = rows, floors
        queries[:, 2:4] = np.array(keys, "<u8").view("<u4").reshape(-1, 2)
        queries[:, 4:] = np.fromiter(chain.from_iterable(options), float, 4 * len(rows)).reshape(-1, 4)
        return find_best(self.values, self._ids.start, self._upload(queries, rows))

    def best(self, queries: Sequence[SampleQuery]) -> list[SampleResult]:
        if not queries:
            return []
        rows, temperatures, keys, floors = zip(*queries, strict=True)
        found = self.start_sampling(rows, keys, [*map(SampleOptions, temperatures)], floors)
        return [SampleResult(score, logit, int(token)) for score, logit, token in found.tolist()]

    def mass(self, queries: Sequence[MassQuery]) -> list[MassResult]:
        if not (rows := [query.row for query in queries]):
            return []
        found = find_mass(self.values, self._upload(np.array(queries, float), rows)).tolist()
        return [MassResult(top, total, above, int(count)) for top, total, above, count in found]

    def _upload(self, queries: np.ndarray, rows: Sequence[int]) -> torch.Tensor:
        if min(rows) < 0 or max(rows) >= self.values.shape[0]:
            raise IndexError(f"The step has {len(self.values)} rows of logits.")
        return upload(torch.from_numpy(queries), self.values.device)
