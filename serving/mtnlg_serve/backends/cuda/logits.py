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

    def start_best(self, draws: Sequence[SampleQuery]) -> torch.Tensor:
        if not draws:
            return self.values.new_empty(0, 3)
        questions = [(row, temperature, floor, key & 0xFFFFFFFF, key >> 32) for row, temperature, key, floor in draws]
        return find_best(self.values, self._ids.start, self._upload(questions))

    def best(self, draws: Sequence[SampleQuery]) -> list[SampleResult]:
        return [SampleResult(score, logit, int(token)) for score, logit, token in self.start_best(draws).tolist()]

    def mass(self, cuts: Sequence[MassQuery]) -> list[MassResult]:
        found = find_mass(self.values, self._upload(cuts)).tolist() if cuts else []
        return [MassResult(top, total, above, int(count)) for top, total, above, count in found]

    def _upload(self, questions: Sequence[tuple[float, ...]]) -> torch.Tensor:
        if not all(0 <= question[0] < len(self.values) for question in questions):
            raise IndexError(f"The step has {len(self.values)} rows of logits.")
        return upload(torch.tensor(questions, dtype=torch.float64), self.values.device)
