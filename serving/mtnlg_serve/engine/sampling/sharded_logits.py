"""Reductions over logits that are sharded by vocabulary. Each rank reduces its shard, and only results are gathered."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from mtnlg.parallel.groups import TensorGroup
from mtnlg.utils.transfers import upload
from mtnlg_serve.backends.base import Backend, Logits, MassQuery, MassResult, SampleQuery, SampleResult


def gather(group: TensorGroup, rows: Sequence[Sequence[float]]) -> list[list[list[float]]]:
    """For each of `rows`, every rank's version of it, in rank order."""
    if group.size == 1:
        return [[list(row)] for row in rows]
    width = len(rows[0]) if rows else 1
    mine = array("d", [number for row in rows for number in row]).tobytes()
    by_rank = [array("d", data).tolist() for data in group.gather_bytes(mine)]
    return [[version[start : start + width] for version in by_rank] for start in range(0, len(by_rank[0]), width)]


def beside(values: Any, numbers: array[Any] | np.ndarray) -> Any:
    """`numbers` as an array of the same library as `values`, on the same device. It does not wait for the device."""
    found = np.frombuffer(numbers, numbers.typecode) if isinstance(numbers, array) else numbers
    return upload(torch.from_numpy(found), values.device) if isinstance(values, torch.Tensor) else found


class ShardedLogits:
    """Every rank must make the same calls, and gets the same results."""

    def __init__(self, backend: Backend, logits: Logits) -> None:
        self._logits, self._group, self.ids = logits, backend.group, backend.ids

    def local(self) -> Any:
        """This rank's shard, writable. Numpy where possible: it is quicker to call, and wakes no threads."""
        if (view := getattr(self._logits, "array", None)) is not None:  # A back end may keep one ready.
            return view
        values = self._logits.values
        return values.numpy() if values.is_cpu else values

    @contextmanager
    def restoring(self, rows: list[int]) -> Iterator[None]:
        """Undoes what the block does to these rows."""
        before = self.local()[rows] if rows else None
        yield
        if rows:
            self.local()[rows] = before

    def best(self, queries: Sequence[SampleQuery]) -> list[SampleResult]:
        mine = self._logits.best(queries)
        if self._group.size == 1:
            return mine
        # `max` keeps the first of equals, and the first rank has the lowest ids.
        winners = (max(by_rank, key=lambda best: best[0]) for by_rank in gather(self._group, mine))
        return [SampleResult(score, logit, int(token)) for score, logit, token in winners]

    def mass(self, queries: Sequence[MassQuery]) -> list[MassResult]:
        mine = self._logits.mass(queries)
        if self._group.size == 1:
            return mine
        merged = []
        for query, by_rank in zip(queries, gather(self._group, mine), strict=True):
            top = max(version[0] for version in by_rank)
            total = above = count = 0.0
            for its_top, its_total, its_above, its_count in by_rank:
                scale = math.exp((its_top - top) / query.temperature) if its_total else 0.0
                total, above, count = total + scale * its_total, above + scale * its_above, count + its_count
            merged.append(MassResult(top, total, above, int(count)))
        return merged

    def at(self, rows: Sequence[int], tokens: Sequence[int]) -> list[float]:
        """The logit of one token in each row."""
        ids = self.ids
        mine = self.local()[list(rows), [token - ids.start if token in ids else 0 for token in tokens]].tolist()
        owned = [(logit if token in ids else 0.0,) for logit, token in zip(mine, tokens, strict=True)]
        return [sum(logit for (logit,) in by_rank) for by_rank in gather(self._group, owned)]

    def highest(self, row: int, count: int) -> np.ndarray:
        """The `count` highest logits of a row, in ascending order."""
        mine = self._logits.values[row].cpu().numpy()
        if len(mine) < count:  # Every rank must send as many.
            mine = np.pad(mine, (0, count - len(mine)), constant_values=-np.inf)
        gathered = self._group.all_gather(torch.from_numpy(np.partition(mine, -count)[-count:]))
        return np.sort(gathered.numpy(), axis=None)[-count:]

    def top(self, rows: Sequence[int], counts: Sequence[int]) -> list[list[tuple[int, float]]]:
        """The highest (id, logit) of each row, in descending order."""
        values = self._logits.values
        candidates: list[tuple[float, float]] = []
        for row, count in zip(rows, counts, strict=True):
            logits, columns = values[row].topk(min(count, len(self.ids)))
            candidates += zip((-logits).tolist(), (columns + self.ids.start).tolist(), strict=True)
            candidates += [(math.inf, -1)] * (count - len(logits))  # Every rank must send as many.
        gathered, found, start = gather(self._group, candidates), [], 0
        for count in counts:
            ranked = sorted(pair for by_rank in gathered[start : start + count] for pair in by_rank)[:count]
            found.append([(int(token), -negated) for negated, token in ranked if token >= 0])
            start += count
        return found
