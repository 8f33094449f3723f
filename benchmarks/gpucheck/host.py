"""What every part is given: the GPUs, and a place for its files and its measurements."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mtnlg.utils.gpus import GpuInfo

ROOT = Path(__file__).parents[2]


class CheckFailed(Exception):
    """A part's own verdict, which needs no traceback."""


class Host(NamedTuple):
    gpus: int  # In a rehearsal, CPU ranks.
    card: GpuInfo | None  # The smallest; None in a rehearsal.
    scratch: Path

    @property
    def is_toy(self) -> bool:
        return self.card is None

    def record(self, name: str, value: float) -> None:
        """At once, so that it outlives a part that crashes or runs out of time."""
        print(f"{name}: {value:.5g}")
        with (self.scratch / "figures.jsonl").open("a") as file:
            file.write(json.dumps([name, value]) + "\n")

    def figures(self) -> dict[str, float]:
        path = self.scratch / "figures.jsonl"
        return dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}
