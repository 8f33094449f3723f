"""Counts what each stage takes away, and keeps a few samples."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import xxhash
from datatrove.data import Document

_SAMPLES = 5
EXCERPT_CHARACTERS = 300


@dataclass
class StageStats:
    affected: int = 0  # Documents dropped or changed.
    documents: int = 0  # The net loss, which is negative where cutting makes more.
    size: int = 0
    samples: list[dict[str, Any]] = field(default_factory=list)

    def add(self, other: StageStats) -> None:
        self.affected += other.affected
        self.documents += other.documents
        self.size += other.size
        self.samples = heapq.nsmallest(_SAMPLES, self.samples + other.samples, key=_sample_order)


def _characters_lost(before: Sequence[str], after: Sequence[str]) -> int:
    return sum(map(len, before)) - sum(map(len, after))


class Stats:
    def __init__(self, lost: Callable[[Sequence[str], Sequence[str]], int] = _characters_lost) -> None:
        self._lost = lost
        self.entries: dict[str, StageStats] = {}

    def record(self, stage: str, document: Document, why: str, left: Sequence[str] = (), **details: Any) -> None:
        """`stage` has dropped `document`, or replaced it with the texts in `left`."""
        size = self._lost([document.text], left)
        sample = {"origin": document.id, "why": why, "text": document.text[:EXCERPT_CHARACTERS]} | details
        self.entries.setdefault(stage, StageStats()).add(StageStats(1, 1 - len(left), size, [sample]))

    def to_json(self) -> dict[str, Any]:
        return {stage: asdict(entry) for stage, entry in self.entries.items()}


def total(all_stats: Iterable[dict[str, Any]]) -> dict[str, StageStats]:
    entries: dict[str, StageStats] = {}
    for stats in all_stats:
        for stage, entry in stats.items():
            entries.setdefault(stage, StageStats()).add(StageStats(**entry))
    return entries


def _sample_order(sample: dict[str, Any]) -> int:
    """A hash, so that the samples are spread over the source and do not depend on its sharding."""
    return xxhash.xxh3_64_intdigest(sample["origin"].encode(errors="backslashreplace"))
