"""The reductions that sampling needs, in plain torch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from mtnlg_serve.backends.base import MassQuery, MassResult, SampleQuery, SampleResult

_LOW_HALF = 0xFFFFFFFF
_MAX_ROWS = 16  # Bounds the temporaries, several of which have 8 bytes a logit.


def _mix(bits: torch.Tensor) -> torch.Tensor:
    bits = ((bits ^ (bits >> 16)) * 0x7FEB352D) & _LOW_HALF
    bits = ((bits ^ (bits >> 15)) * 0x846CA68B) & _LOW_HALF
    return bits ^ (bits >> 16)


def gumbel_noise(keys: Sequence[int], ids: range, device: torch.device | str = "cpu") -> torch.Tensor:
    """[keys, ids], as `SampleQuery` defines it."""
    low, high = torch.tensor([(key & _LOW_HALF, key >> 32) for key in keys], device=device).T[:, :, None]
    bits = _mix((_mix(torch.arange(ids.start, ids.stop, device=device) ^ low) + high) & _LOW_HALF)
    uniform = ((bits.float() + 0.5) / 2**32).clamp_(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


class TorchLogits:
    def __init__(self, values: torch.Tensor, ids: range) -> None:
        self.values, self._ids = values, ids

    def best(self, queries: Sequence[SampleQuery]) -> list[SampleResult]:
        return [SampleResult(score, logit, int(token)) for score, logit, token in self.start_best(queries).tolist()]

    def start_best(self, queries: Sequence[SampleQuery]) -> torch.Tensor:
        parts = [self._best(queries[at:][:_MAX_ROWS]) for at in range(0, len(queries), _MAX_ROWS)]
        return torch.cat(parts) if parts else self.values.new_empty(0, 3)

    def mass(self, queries: Sequence[MassQuery]) -> list[MassResult]:
        return [mass for at in range(0, len(queries), _MAX_ROWS) for mass in self._mass(queries[at:][:_MAX_ROWS])]

    def _column(self, numbers: list[float]) -> torch.Tensor:
        return self.values.new_tensor(numbers)[:, None]

    def _best(self, queries: Sequence[SampleQuery]) -> torch.Tensor:
        logits = self.values[[query.row for query in queries]]
        scores = logits / self._column([query.temperature or 1.0 for query in queries])
        if noisy := [index for index, query in enumerate(queries) if query.temperature]:
            scores[noisy] += gumbel_noise([queries[index].key for index in noisy], self._ids, logits.device)
        allowed = logits > self._column([query.floor for query in queries])
        top, columns = scores.masked_fill_(~allowed, -math.inf).max(dim=1)
        chosen = logits.gather(1, columns[:, None])[:, 0]
        found = torch.stack([top, chosen, (columns + self._ids.start).to(top)], dim=1)
        return found.where(top[:, None] > -math.inf, found.new_tensor([-math.inf, -math.inf, -1]))

    def _mass(self, queries: Sequence[MassQuery]) -> list[MassResult]:
        logits = self.values[[query.row for query in queries]]
        top = logits.amax(dim=1, keepdim=True)
        weights = ((logits - top) / self._column([query.temperature for query in queries])).exp_()
        weights.masked_fill_(top == -math.inf, 0.0)
        above = logits > self._column([query.threshold for query in queries])
        columns = (top[:, 0], weights.sum(1), (weights * above).sum(1), above.sum(1))
        return [MassResult(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
