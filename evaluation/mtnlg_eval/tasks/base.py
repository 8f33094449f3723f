"""What a task is, and the interface of its evaluator."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from mtnlg_data.tables import Row

if TYPE_CHECKING:
    from mtnlg_eval.model import MtnlgLM


class File(NamedTuple):
    """One form in which a split may lie under the data folder."""

    path: str
    read: Callable[[Path], list[Row]]
    caveat: str = ""  # Why scores on it are not comparable with published ones.


class Hub(NamedTuple):
    path: str
    name: str | None
    split: str
    shots_split: str | None = None
    revision: str | None = None
    convert: Callable[[list[Row]], list[Row]] | None = None  # Where its rows are not those that the task takes.


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    kind: str = "harness:HarnessEvaluator"  # An `Evaluator` in this package, imported only when it is needed.
    metrics: tuple[str, ...] = ("acc",)  # Those that the table shows, the main one first.
    files: tuple[File, ...]  # The first that exists is scored.
    shot_files: tuple[File, ...] = ()
    rows: int | None = None  # Of the whole official split.
    shot_rows: int | None = None  # Of the whole split that the protocol draws shots from, if there is one.
    publisher: str = ""  # Where to get the files.
    definition: str | Mapping[str, Any] = ""  # The harness's file for the task, or a definition in its terms.
    hub: Hub | None = None  # Where there is no harness file to say so.
    takes_shots: bool = True


@dataclass(frozen=True, kw_only=True)
class Options:
    shots: int = 0
    limit: int | None = None
    seed: int = 1234  # The harness's own for shots.
    stride: int | None = None

    def sample(self, total: int) -> list[int]:
        """Which items to score. A smaller sample is part of each larger one."""
        return sorted(random.Random(self.seed).sample(range(total), total)[: self.limit])


@dataclass(frozen=True, kw_only=True)
class Data:
    rows: Sequence[Row]
    shots: Sequence[Row] | None = None  # None: shots come from the other rows.
    source: str
    caveats: list[str] = field(default_factory=list)


class Item(NamedTuple):
    id: int  # Its index in the split.
    request: Any  # As JSON, all that the model is asked.


class Evaluator(Protocol):
    """Scores one task on a sample of its items."""

    protocol: str
    total: int  # How many items there are to sample from.
    items: list[Item]

    def __init__(self, task: Task, data: Data, options: Options, model: MtnlgLM) -> None: ...

    def run_requests(self, requests: list[Any]) -> list[Row]:
        """The model's response to each request, as JSON."""

    def score(self, item: Item, response: Row) -> Row:
        """Score one response, and return the item's record."""

    def summarize(self, records: list[Row]) -> tuple[dict[str, float | None], Row]:
        """The metrics, with a `_stderr` for each, and facts on how they were measured."""
