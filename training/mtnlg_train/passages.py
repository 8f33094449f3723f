"""An encoder's samples, as the trainer hands them around."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mtnlg_data.blend import Blend, SampleId
from mtnlg_data.passages import Passage, PassageSource
from mtnlg_train.sequences import Sequences

_FILLER = Passage(np.zeros(1, np.int64), 1)


@dataclass(frozen=True)
class Passages:
    """Each keeps its own length: there is no padding."""

    items: Sequence[Passage]
    keys: Sequence[int]  # A hash of the seed and each sample's id, from which its dropout follows.

    def __len__(self) -> int:
        return len(self.items)

    @property
    def tokens(self) -> int:
        return sum(len(item.ids) for item in self.items)

    @property
    def counts(self) -> tuple[int, ...]:
        """What each term of the loss is a mean over: the masked tokens, and the samples with a target."""
        return sum(len(item.masked) for item in self.items), sum(bool(item.target) for item in self.items)

    def split(self, count: int, size: int) -> list[Passages]:
        """`count` parts of up to `size`, each in order of length. One that would be empty has an unscored token."""
        parts = []
        for start in range(0, count * size, size):
            chosen = sorted(range(len(self))[start : start + size], key=lambda number: len(self.items[number].ids))
            parts.append(Passages([self.items[n] for n in chosen] or [_FILLER], [self.keys[n] for n in chosen] or [-1]))
        return parts


Samples = Sequences | Passages


def read_samples(blend: Blend, samples: Sequence[SampleId]) -> Samples:
    sources = [source for source in blend.sources if isinstance(source, PassageSource)]
    if not sources:
        return Sequences.read(blend, samples)
    keys = list(map(blend.key, samples))
    return Passages([sources[s.source].passage(s.window, key) for s, key in zip(samples, keys, strict=True)], keys)
