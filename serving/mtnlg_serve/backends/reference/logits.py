"""The reductions that sampling needs, in plain torch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from mtnlg_serve.backends.base import MassQuery, MassResult, SampleOptions, SampleQuery, SampleResult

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


def _least_kept(logits: torch.Tensor, options: Sequence[SampleOptions]) -> torch.Tensor:
    """[rows, 1]: the lowest logit that top-k, top-p and min-p keep."""
    temperature, top_k, top_p, min_p = logits.new_tensor(options).T[:, :, None]
    ordered = logits.sort(descending=True).values
    weights = ((ordered - ordered[:, :1]) / temperature.where(temperature > 0, 1.0)).exp_()
    kept = (top_k == 0) | (torch.arange(logits.shape[1], device=logits.device) < top_k)
    masses = (weights * kept).double()
    kept &= (weights >= min_p) & ((top_p == 1) | (masses.cumsum(1) - masses < top_p * masses.sum(1, keepdim=True)))
    return ordered.gather(1, (kept.sum(1, keepdim=True) - 1).clamp_(min=0))


class TorchLogits:
    def __init__(self, values: torch.Tensor, ids: range) -> None:
        self.values, self._ids = values, ids

    def with_values(self, values: torch.Tensor, ids: range) -> TorchLogits:
        return TorchLogits(values, ids)

    def best(self, queries: Sequence[SampleQuery]) -> list[SampleResult]:
        return [SampleResult(score, logit, int(token)) for score, logit, token in self._all_best(queries, ()).tolist()]

    def start_sampling(
        self, rows: Sequence[int], keys: Sequence[int], options: Sequence[SampleOptions]
    ) -> torch.Tensor:
        asked = zip(rows, keys, options, strict=True)
        return self._all_best([SampleQuery(row, each.temperature, key, -math.inf) for row, key, each in asked], options)

    def _all_best(self, queries: Sequence[SampleQuery], options: Sequence[SampleOptions]) -> torch.Tensor:
        starts = range(0, len(queries), _MAX_ROWS)
        parts = [self._best(queries[at : at + _MAX_ROWS], options[at : at + _MAX_ROWS]) for at in starts]
        return torch.cat(parts) if parts else self.values.new_empty(0, 3)

    def mass(self, queries: Sequence[MassQuery]) -> list[MassResult]:
        return [mass for at in range(0, len(queries), _MAX_ROWS) for mass in self._mass(queries[at:][:_MAX_ROWS])]

    def _column(self, numbers: list[float]) -> torch.Tensor:
        return self.values.new_tensor(numbers)[:, None]

    def _best(self, queries: Sequence[SampleQuery], options: Sequence[SampleOptions]) -> torch.Tensor:
        logits = self.values[[query.row for query in queries]]
        if any(each != SampleOptions(each.temperature) for each in options):
            logits.masked_fill_(logits < _least_kept(logits, options), -math.inf)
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
