"""Dropout masks and attention masks for a training micro-batch, in plain torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
import xxhash
from torch.nn import functional

from mtnlg.model.attention import AttentionSpec, Batch
from mtnlg.model.ops import Ops
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.layers.microbatch import DecoderMicroBatch

_ALL = slice(None)


class DropoutMasks(ABC):
    """A mask is seeded by the sample and the layer alone, so it is the same under recomputation and on any layout."""

    def __init__(self, keys: Sequence[int], recipe: Recipe, device: torch.device | str, training: bool) -> None:
        self.device, self.keys, self._generator = torch.device(device), keys, torch.Generator(device)
        self.dropout, self.attention_dropout = (recipe.dropout, recipe.attention_dropout) if training else (0.0, 0.0)

    @abstractmethod
    def hidden_mask(self, name: str, width: int) -> torch.Tensor:
        """The mask [tokens, width] of a layer's output."""

    def fill_mask(self, key: int, name: str, rate: float, out: torch.Tensor) -> None:
        self._generator.manual_seed(xxhash.xxh3_64_intdigest(f"{key}/{name}".encode()))
        torch.ge(torch.rand(out.shape, generator=self._generator, device=self.device), rate, out=out)

    def kept(self, names: Iterable[str], shape: tuple[int, ...], rate: float, samples: slice = _ALL) -> torch.Tensor:
        """A mask [samples, names, *shape]."""
        names, keys = list(names), self.keys[samples]
        mask = torch.empty(len(keys), len(names), *shape, dtype=torch.bool, device=self.device)
        for key, masks in zip(keys, mask, strict=True):
            for name, one in zip(names, masks, strict=True):
                self.fill_mask(key, name, rate, one)
        return mask

    def drop_attention(self, spec: AttentionSpec, weights: torch.Tensor, samples: slice = _ALL) -> torch.Tensor:
        """Dropout on attention weights, [samples, heads, queries, keys]."""
        names = (f"blocks.{spec.layer}.head.{spec.first_head + head}" for head in range(spec.heads))
        rate = self.attention_dropout
        return weights * self.kept(names, weights.shape[2:], rate, samples) / (1 - rate) if rate else weights


class PlainBatch(DropoutMasks):
    def __init__(
        self, micro_batch: DecoderMicroBatch, recipe: Recipe, device: torch.device | str, training: bool
    ) -> None:
        super().__init__(micro_batch.keys.tolist(), recipe, device, training)
        self.sequences, self.length = micro_batch.inputs.shape
        self.unpadded = micro_batch.unpadded.to(device, non_blocking=True)
        self._indices = torch.arange(self.length).expand(micro_batch.inputs.shape)
        self._starts = torch.zeros_like(micro_batch.inputs)  # Of each token's document.
        if recipe.isolate_documents:
            begins = micro_batch.documents.diff(prepend=micro_batch.documents[:, :1]) != 0
            self._starts = (self._indices * begins).cummax(dim=1).values
        self.positions = (self._indices - self._starts).flatten().to(device, non_blocking=True)

    def first_visible(self, window: int | None) -> torch.Tensor:
        """[sequences, length], on the host. Each token sees from there up to itself."""
        return self._starts if window is None else self._starts.maximum(self._indices - window + 1)

    def hidden_mask(self, name: str, width: int) -> torch.Tensor:
        return self.kept([name], (self.length, width), self.dropout).flatten(0, 2)

    def by_head(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.unflatten(0, (self.sequences, self.length)).transpose(1, 2)

    def visible(self, window: int | None) -> torch.Tensor:
        """[sequences, 1, queries, keys]."""
        keys = torch.arange(self.length, device=self.device)
        return ((keys >= self.first_visible(window).to(self.device)[:, :, None]) & (keys <= keys[:, None]))[:, None]

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        key, value = (self.by_head(x).repeat_interleave(spec.heads // spec.kv_heads, dim=1) for x in (key, value))
        scores = self.by_head(query * spec.scale) @ key.mT
        weights = functional.softmax(
            scores.masked_fill(~self.visible(spec.window), -torch.inf), -1, dtype=torch.float32
        )
        return (self.drop_attention(spec, weights).to(value.dtype) @ value).transpose(1, 2).flatten(0, 1)


class PlainDropout(Ops):
    def dropout(self, hidden: torch.Tensor, batch: Batch, name: str) -> torch.Tensor:
        assert isinstance(batch, DropoutMasks)
        if not batch.dropout:
            return hidden
        return hidden * self.rows_of(batch.hidden_mask(name, hidden.shape[1]), hidden) / (1 - batch.dropout)

    def rows_of(self, whole: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """The rows of `whole`, which has one for each token, that go with those of `hidden`."""
        return whole
