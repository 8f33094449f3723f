"""A dataset as numbered samples of `context + 1` tokens. Some are held out for validation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections import defaultdict
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import xxhash

from mtnlg.errors import MtnlgError
from mtnlg_data.indexed_dataset import IndexedDataset
from mtnlg_data.permutation import permuted


class Sample(NamedTuple):
    tokens: np.ndarray
    scored: np.ndarray  # For each token, whether the loss counts its prediction.
    boundaries: np.ndarray  # Where each document but the first begins.


class HoldOut:
    """Which of `size` items are held out: one at random from each stretch of 1 / `fraction` of them.

    Appending items therefore leaves the earlier choices as they were. Unless `spread`, it is the last ones, as in
    version 1 runs. Saved runs rely on this never changing.
    """

    def __init__(self, size: int, fraction: float, spread: bool, fewest: int = 1) -> None:
        self.validation = max(fewest, held_out(size, fraction)) if fraction else 0
        self.training = size - self.validation
        self._spread = spread and self.validation > 0 and self.training > 0
        self._rate = max(Fraction(str(fraction)), Fraction(self.validation, max(1, size)))

    def item(self, number: int) -> int:
        """The index of an item, given its number in an order that has the training ones first."""
        if not self._spread:
            return number
        if number >= self.training:
            return self._held(number - self.training)
        held, total = self._rate.as_integer_ratio()
        stretch = ((number + 1) * held - 1) // (total - held)
        if stretch >= self.validation:
            return number + self.validation
        return number + stretch + (number + stretch >= self._held(stretch))

    def _held(self, stretch: int) -> int:
        held, total = self._rate.as_integer_ratio()
        start, stop = stretch * total // held, (stretch + 1) * total // held
        return start + xxhash.xxh3_64_intdigest(str(stretch).encode()) % (stop - start)


class Source:
    """Numbered samples: first those for training, then those held out. With a fraction of 1, that is all."""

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

    def __init__(self, dataset: IndexedDataset, context: int, validation_fraction: float, spread: bool) -> None:
        super().__init__(dataset, context)
        tokens = len(dataset.tokens)
        self._split = HoldOut((tokens - 1) // context, validation_fraction, spread)
        self.training_windows, self.validation_windows = self._split.training, self._split.validation
        trains = validation_fraction < 1
        if self.training_windows < trains:
            purpose = "one training and one validation sample" if 0 < validation_fraction < 1 else "one sample"
            raise MtnlgError(
                f"{dataset.prefix} has {tokens:,} tokens, but a context of {context:,} needs "
                f"{(trains + self.validation_windows) * context + 1:,} for {purpose}. Add text, or shorten the context."
            )

    def sample(self, window: int) -> Sample:
        start = self._split.item(window) * self._context
        stop = start + self._context + 1
        scored = np.ones(self._context + 1, bool)
        return Sample(self.dataset.tokens[start:stop], scored, self.dataset.boundaries(start, stop) - start)


class ExampleSource(TokenSource):
    """Whole fine-tuning examples, then padding: as many to a sample as fit, or at most `limit`."""

    def __init__(
        self,
        dataset: IndexedDataset,
        context: int,
        validation_fraction: float,
        spread: bool,
        packed: bool,
        limit: int | None,
        skip_long: bool,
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
        split = HoldOut(len(kept), validation_fraction, spread)
        if split.training < 1 and validation_fraction < 1:
            raise MtnlgError(f"{dataset.prefix} has one example to use. Add more, or set validation_fraction: 0.")
        held = [split.item(number) for number in range(split.training, len(kept))]
        trained = np.delete(kept, held)
        training, validation = (
            _pack(part, lengths, room, limit) if packed else part[:, None].tolist() for part in (trained, kept[held])
        )
        self._rows, self.training_examples = training + validation, len(trained)
        self.training_windows, self.validation_windows = len(training), len(validation)
        self.summary = f"{len(held):,} examples in {len(validation):,} sequences"
        if training:
            self.summary = (
                f"{len(trained):,} examples in {len(training):,} sequences, "
                f"{lengths[trained].sum() / (room * len(training)):.0%} full; {len(held):,} held out"
            )
        self.summary += f"; {len(long):,} left out as too long" if len(long) else ""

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


def _pack(examples: np.ndarray, lengths: np.ndarray, room: int, limit: int | None) -> list[list[int]]:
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
        if len(row) == limit:
            continue
        if not rows_by_space[space - length]:
            insort(spaces, space - length)
        rows_by_space[space - length].append(row)
    return rows
