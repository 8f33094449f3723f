"""Samples as tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mtnlg_data.blend import UNSCORED, Blend, SampleId


@dataclass(frozen=True)
class Sequences:
    """Some samples, as int64 on the host."""

    inputs: torch.Tensor  # [sequences, length]
    targets: torch.Tensor  # The same shape. UNSCORED counts for nothing.
    documents: torch.Tensor  # The same shape: each input's document, counted from 0 within its sequence.
    keys: torch.Tensor  # [sequences]: a hash of the seed and the sample's id, from which its dropout follows.

    @classmethod
    def read(cls, blend: Blend, samples: Sequence[SampleId]) -> Sequences:
        inputs, targets, documents = map(torch.from_numpy, blend.rows(samples))
        keys = torch.tensor([blend.key(sample) for sample in samples], dtype=torch.int64)
        return cls(inputs, targets, documents, keys)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def tokens(self) -> int:
        return self.inputs.numel()

    @property
    def counts(self) -> tuple[int, ...]:
        """What the loss's one term is a mean over: the scored tokens."""
        return (int((self.targets != UNSCORED).sum()),)

    def split(self, count: int, size: int) -> list[Sequences]:
        """`count` parts of `size` sequences, filled up with unscored ones."""

        def parts(tensor: torch.Tensor, fill: int) -> tuple[torch.Tensor, ...]:
            filler = tensor.new_full((count * size - len(tensor), *tensor.shape[1:]), fill)
            return torch.cat([tensor, filler]).split(size)

        columns = parts(self.inputs, 0), parts(self.targets, UNSCORED), parts(self.documents, 0), parts(self.keys, 0)
        return [Sequences(*part) for part in zip(*columns, strict=True)][:count]
