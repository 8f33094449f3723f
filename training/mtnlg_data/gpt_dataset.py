"""A dataset as numbered samples of `context + 1` tokens. The last ones are held out for validation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections import defaultdict
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from mtnlg.errors import MtnlgError
from mtnlg_data.indexed_dataset import IndexedDataset
from mtnlg_data.permutation import permuted


class Sample(NamedTuple):
    tokens: np.ndarray
    scored: np.ndarray  # For each token, whether the loss counts its prediction.
    boundaries: np.ndarray  # Where each document but the first begins.


class Source:
    """Numbered samples: first those for training, then those held out."""

    identity: str  # A hash of the content, independent of its path.
    training_windows: int
    validation_windows: int

    def training_window(self, position: int, seed: int) -> int:
        epoch, index = divmod(position, self.training_windows)
        return permuted(index, self.training_windows, f"{seed}/{self.identity}/{epoch}")

    def validation_window(self, position: int) -> int:
        """Shuffled, so that a few samples cover the held-out text. Unseeded, so that runs are comparable."""
        return self.training_windows + permuted(position, self.validation_windows, "validation")


class TokenSource(Source, ABC):
    def __init__(self, dataset: IndexedDataset, context: int) -> None:
        self.dataset, self.identity, self._context = dataset, dataset.identity, context

    @abstractmethod
    def sample(self, window: int) -> Sample: ...


class TextSource(TokenSource):
    """Windows of the token stream, `context` apart."""

    def __init__(self, dataset: IndexedDataset, context: int, validation_fraction: float) -> None:
        super().__init__(dataset, context)
        tokens = len(dataset.tokens)
        windows = (tokens - 1) // context
        self.validation_windows = held_out(windows, validation_fraction)
        self.training_windows = windows - self.validation_windows
        if self.training_windows < 1:
            purpose = "one training and one validation sample" if validation_fraction else "one sample"
            raise MtnlgError(
                f"{dataset.prefix} has {tokens:,} tokens, but a context of {context:,} needs "
                f"{(1 + self.validation_windows) * context + 1:,} for {purpose}. Add text, or shorten the context."
            )

    def sample(self, window: int) -> Sample:
        start, stop = window * self._context, (window + 1) * self._context + 1
        scored = np.ones(self._context + 1, bool)
        return Sample(self.dataset.tokens[start:stop], scored, self.dataset.boundaries(start, stop) - start)


class ExampleSource(TokenSource):
    """Whole fine-tuning examples, then padding: one to a sample, or as many as fit."""

    def __init__(
        self, dataset: IndexedDataset, context: int, validation_fraction: float, packed: bool, skip_long: bool
    ) -> None:
        super().__init__(dataset, context)
        room, lengths = context + 1, dataset.document_lengths()
        kept, long = np.flatnonzero(lengths <= room), np.flatnonzero(lengths > room)
        if len(long) and not (skip_long and len(kept)):
            raise MtnlgError(
                f"{dataset.prefix}: {len(long):,} of {len(lengths):,} examples do not fit in a context of {context:,}. "
                f"The first is number {long[0] + 1:,}, and the longest needs {lengths.max() - 1:,}. Shorten them"
                + (", raise context, or leave them out with skip_long: true." if len(kept) else " or raise context.")
            )
        split = len(kept) - held_out(len(kept), validation_fraction)
        if split < 1:
            raise MtnlgError(f"{dataset.prefix} has one example to use. Add more, or set validation_fraction: 0.")
        training, validation = (
            _pack(part, lengths, room) if packed else part[:, None].tolist() for part in (kept[:split], kept[split:])
        )
        self._rows = training + validation
        self.training_windows, self.validation_windows = len(training), len(validation)
        self.summary = (
            f"{split:,} examples in {len(training):,} sequences, "
            f"{lengths[kept[:split]].sum() / (room * len(training)):.0%} full; {len(kept) - split:,} held out"
        ) + (f"; {len(long):,} left out as too long" if len(long) else "")

    def sample(self, window: int) -> Sample:
        tokens, scored = np.zeros(self._context + 1, np.int64), np.zeros(self._context + 1, bool)
        ends = [0]
        for example in self._rows[window]:
            ids = self.dataset[example]
            where = slice(ends[-1], ends[-1] + len(ids))
            tokens[where], scored[where] = ids, self.dataset.replies(example)
            scored[where.start] = False  # An example's first token has no context to be predicted from.
            ends.append(where.stop)
        return Sample(tokens, scored, np.array(ends[1:]))


def held_out(count: int, fraction: float) -> int:
    return max(1, int(count * Fraction(str(fraction)))) if fraction else 0


def _pack(examples: np.ndarray, lengths: np.ndarray, room: int) -> list[list[int]]:
    """Sequence packing by best-fit decreasing. Saved runs rely on this never changing."""
    rows: list[list[int]] = []
    rows_by_space: dict[int, list[list[int]]] = defaultdict(list)
    spaces: list[int] = []  # The distinct amounts of free space in the rows, sorted.
    examples = examples[np.argsort(-lengths[examples], kind="stable")]
    for example, length in zip(examples.tolist(), lengths[examples].tolist(), strict=True):
        if (index := bisect_left(spaces, length)) == len(spaces):
            rows.append([])
            space, row = room, rows[-1]
        else:
            space = spaces[index]
            row = rows_by_space[space].pop()
            if not rows_by_space[space]:
                del spaces[index]
        row.append(example)
        if not rows_by_space[space - length]:
            insort(spaces, space - length)
        rows_by_space[space - length].append(row)
    return rows
