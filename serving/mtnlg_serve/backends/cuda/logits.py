"""A step's logits, reduced on the device."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mtnlg_serve.backends.base import MassQuery, MassResult, SampleQuery, SampleResult
from mtnlg_serve.backends.cuda.device import upload
from mtnlg_serve.backends.cuda.kernels.sampling import find_best, find_mass


class CudaLogits:
    def __init__(self, values: torch.Tensor, ids: range) -> None:
        self.values, self._ids = values, ids

    def start_best(self, queries: Sequence[SampleQuery]) -> torch.Tensor:
        if not queries:
            return self.values.new_empty(0, 3)
        packed = [(row, temperature, floor, key & 0xFFFFFFFF, key >> 32) for row, temperature, key, floor in queries]
        return find_best(self.values, self._ids.start, self._upload(packed))

    def best(self, queries: Sequence[SampleQuery]) -> list[SampleResult]:
        return [SampleResult(score, logit, int(token)) for score, logit, token in self.start_best(queries).tolist()]

    def mass(self, queries: Sequence[MassQuery]) -> list[MassResult]:
        found = find_mass(self.values, self._upload(queries)).tolist() if queries else []
        return [MassResult(top, total, above, int(count)) for top, total, above, count in found]

    def _upload(self, queries: Sequence[tuple[float, ...]]) -> torch.Tensor:
        if not all(0 <= query[0] < len(self.values) for query in queries):
            raise IndexError(f"The step has {len(self.values)} rows of logits.")
        return upload(torch.tensor(queries, dtype=torch.float64), self.values.device)
