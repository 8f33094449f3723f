"""Blends datasets by weight, in a deterministic order that every rank can compute."""

from __future__ import annotations

import copy
import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mtnlg.errors import MtnlgError
from mtnlg_data.gpt_dataset import ExampleSource, Sample, Source, TextSource, TokenSource
from mtnlg_data.indexed_dataset import IndexedDataset

UNSCORED = -1

_STATE_VERSION = 1


class SampleId(NamedTuple):
    source: int
    window: int
    draw: int = -1  # How many training samples the source gave before this one; -1 for a held-out one.


class Rows(NamedTuple):
    """Samples as int64 arrays of `[samples, context]`."""

    inputs: np.ndarray
    targets: np.ndarray  # UNSCORED for prompts and padding.
    documents: np.ndarray  # Each input's document, counted from 0 within its sample.


class Blend:
    """An endless stream of samples from weighted .bin/.idx prefixes, or from sources that are already open.

    `vocab_size` bounds the ids that `tokens` returns; without it, each dataset's recorded size does.
    Fine-tuning examples share a sample if `packed`, up to `pack_limit` of them. `skip_long` lists the sources that
    may drop overlong ones. `spread` is `HoldOut`'s. `validation` is held out whole, and comes last in `self.sources`.
    """

    def __init__(
        self,
        sources: Sequence[str | Path | Source],
        weights: Sequence[float],
        context: int,
        seed: int,
        validation_fraction: float,
        vocab_size: int | None = None,
        packed: bool = False,
        pack_limit: int | None = None,
        skip_long: Collection[int] = (),
        spread: bool = True,
        validation: Path | Source | None = None,
    ) -> None:
        if len(weights) != len(sources) or not any(weights) or not all(0 <= weight < math.inf for weight in weights):
            raise MtnlgError(f"Give each source a weight of 0 or more, and at least one above 0; got {list(weights)}.")
        if context < 1:
            raise MtnlgError(f"The context must be 1 token or more; got {context}.")
        if not 0 <= validation_fraction < 1:
            raise MtnlgError(f"The validation fraction must be at least 0 and below 1; got {validation_fraction}.")

        def opened(item: str | Path | Source, fraction: float, skips: bool) -> Source:
            if isinstance(item, Source):
                return item
            if (dataset := IndexedDataset(item)).holds_examples:
                return ExampleSource(dataset, context, fraction, spread, packed, pack_limit, skips)
            return TextSource(dataset, context, fraction, spread)

        self.sources = [opened(item, validation_fraction, number in skip_long) for number, item in enumerate(sources)]
        numbers: dict[str, int] = {}
        for number, source in enumerate(self.sources):
            if (first := numbers.setdefault(source.identity, number)) != number:
                raise MtnlgError(
                    f"Data sources {first + 1} and {number + 1} hold the same tokens. Keep one and add up the weights."
                )
        self._identities = list(numbers)
        self.context = context
        self._seed = seed
        self._vocab_size = vocab_size
        self._settings = {"context": context, "seed": seed, "validation_fraction": validation_fraction}
        if any(isinstance(source, ExampleSource) for source in self.sources):
            self._settings["isolate_documents"] = packed
        self.weights = _integer_weights(weights)
        self._order = _RoundRobin(self.weights)
        self._positions = dict.fromkeys(self._identities, 0)
        if validation:
            self.sources.append(opened(validation, 1, bool(skip_long)))

    def next_batch(self, n: int) -> list[SampleId]:
        """The next `n` training samples. The stream is the same however it is divided into batches."""
        batch = []
        for _ in range(n):
            number = self._order.next()
            source = self.sources[number]
            draw = self._positions[source.identity]
            batch.append(SampleId(number, source.training_window(draw, self._seed), draw))
            self._positions[source.identity] += 1
        return batch

    def fork(self) -> Blend:
        """The same stream from here on, over the same open sources. Reading one does not move the other."""
        fork = copy.copy(self)
        fork._order, fork._positions = copy.deepcopy(self._order), dict(self._positions)
        return fork

    def skip(self, n: int) -> None:
        """Pass over `n` training samples. The round robin is periodic, so the cost stops growing with `n`."""
        while n:
            credits, period = self._order.credits.tolist(), min(n, sum(self.weights))
            taken = Counter(self._order.next() for _ in range(period))
            rounds = n // period if self._order.credits.tolist() == credits else 1
            for number, count in taken.items():
                self._positions[self._identities[number]] += rounds * count
            n -= rounds * period

    def validation(self, limit: int | None = None) -> list[SampleId]:
        """Up to `limit` distinct held-out samples, mixed by weight while each source lasts. Always the same ones."""
        weights = zip([*self.weights, 1], self.sources, strict=False)
        order = _RoundRobin([weight * bool(source.validation_windows) for weight, source in weights])
        taken = [0] * len(self.sources)
        samples: list[SampleId] = []
        while order.total and (limit is None or len(samples) < limit):
            number = order.next()
            samples.append(SampleId(number, self.sources[number].validation_window(taken[number])))
            taken[number] += 1
            if taken[number] == self.sources[number].validation_windows:
                order.drop(number)
        return samples

    def tokens(self, sample_ids: Sequence[SampleId]) -> np.ndarray:
        """int64 ids, `[len(sample_ids), context + 1]`."""
        return np.array([self._sample(item).tokens for item in sample_ids], np.int64).reshape(-1, self.context + 1)

    def rows(self, sample_ids: Sequence[SampleId]) -> Rows:
        rows = Rows(*np.zeros((3, len(sample_ids), self.context), np.int64))
        for row, (tokens, scored, boundaries) in enumerate(map(self._sample, sample_ids)):
            rows.inputs[row], rows.targets[row] = tokens[:-1], tokens[1:]
            rows.targets[row, ~scored[1:]] = UNSCORED
            rows.documents[row, boundaries[boundaries < self.context]] = 1
        return rows._replace(documents=rows.documents.cumsum(axis=1))

    def key(self, sample: SampleId) -> int:
        """A 63-bit random seed for one visit to a sample. Saved runs rely on this never changing."""
        name = f"{self._seed}/{self.sources[sample.source].identity}/{sample.window}/{sample.draw}"
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little") >> 1

    def state(self) -> dict[str, Any]:
        """The position in the stream, as JSON. Processes that hold the same data have equal states."""
        return {
            "version": _STATE_VERSION,
            **self._settings,
            "positions": dict(self._positions),
            "shares": self._by_identity(self.weights),
            "credits": self._by_identity(self._order.credits.tolist()),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Resume each source from its saved position, whatever the weights now are. A new source starts at 0."""
        if state.get("version") != _STATE_VERSION:
            raise MtnlgError(f"The saved data position has unknown version {state.get('version')}. Upgrade mtnlg.")
        for name, value in self._settings.items():
            if state.get(name, value) != value:
                raise MtnlgError(
                    f"The run was saved with {name} {state[name]}, and {value} would repeat or skip samples. "
                    "Change it back, or start a new run from the checkpoint."
                )
        # The positions of sources that have left the blend stay, in case they return.
        self._positions = dict.fromkeys(self._identities, 0) | state["positions"]
        same_mix = state["shares"] == self._by_identity(self.weights)
        self._order.credits[:] = [state["credits"][identity] if same_mix else 0 for identity in self._identities]

    def _sample(self, sample_id: SampleId) -> Sample:
        source = self.sources[sample_id.source]
        assert isinstance(source, TokenSource)
        sample, dataset = source.sample(sample_id.window), source.dataset
        recorded_size = dataset.sidecar.vocab_size if dataset.sidecar else 2**31
        dataset.require_in_vocabulary(sample.tokens, self._vocab_size or recorded_size)
        return sample

    def _by_identity(self, values: Iterable[int]) -> dict[str, int]:
        return dict(zip(self._identities, values, strict=True))


def is_position(state: Mapping[str, Any]) -> bool:
    """Whether `state` has the form that `Blend.state` gives."""
    positions, shares, credits = (state.get(key) for key in ("positions", "shares", "credits"))
    if not (isinstance(positions, dict) and isinstance(shares, dict) and isinstance(credits, dict)):
        return False
    named = state.keys() - {"positions", "shares", "credits", "isolate_documents"}
    return named == {"version", "context", "seed", "validation_fraction"} and (
        credits.keys() == shares.keys() <= positions.keys()
    )


def _integer_weights(weights: Sequence[float]) -> list[int]:
    """The smallest integers in the weights' ratio, so that no rounding error builds up over a long run."""
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = Fraction(math.lcm(*(f.denominator for f in fractions)), math.gcd(*(f.numerator for f in fractions)))
    return [int(fraction * scale) for fraction in fractions]


class _RoundRobin:
    """Smooth weighted round robin: each source gains its weight in credit, and the one with the most is chosen."""

    def __init__(self, weights: Sequence[int]) -> None:
        self.total = sum(weights)
        kind = np.int64 if self.total * len(weights) < 2**62 else object
        self._weights, self.credits = np.array(weights, kind), np.zeros(len(weights), kind)
        self._active = np.flatnonzero(self._weights)

    def next(self) -> int:
        self.credits += self._weights
        chosen = int(self._active[self.credits[self._active].argmax()])
        self.credits[chosen] -= self.total
        return chosen

    def drop(self, number: int) -> None:
        self.total -= int(self._weights[number])
        self._weights[number] = 0
        self._active = np.flatnonzero(self._weights)
