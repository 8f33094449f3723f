"""Attention. The model is given a `Batch`, and knows nothing of sequences, masks or KV caches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, groupby
from typing import Protocol

import torch
from torch.nn import functional

from mtnlg.config import ModelConfig
from mtnlg.model.relative_bias import bias_matrix
from mtnlg.parallel.layout import heads_of


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention on one rank."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    first_head: int = 0  # This rank's, among all the query heads.
    alibi_slopes: tuple[float, ...] = ()  # With ALiBi, what each head's score loses for each position of distance.

    @classmethod
    def of(cls, config: ModelConfig, layer: int, tp: int, rank: int) -> AttentionSpec:
        heads, scale, window = heads_of(config, tp, rank), config.attention_scale(layer), config.attention_window(layer)
        slopes = tuple(_alibi_slope(head, config.heads) for head in heads.query) if config.positions == "alibi" else ()
        return cls(layer, len(heads.query), len(heads.kv), config.head_size, scale, window, heads.query.start, slopes)


def _alibi_slope(head: int, heads: int) -> float:
    """A geometric series over a power of two of heads. Any further heads fall between its terms."""
    power = 1 << heads.bit_length() - 1
    return float(2 ** (-8 * (head + 1 if head < power else head - power + 0.5) / power))


class Batch(Protocol):
    """The flat tokens of one forward pass: their positions, and how they attend to each other."""

    positions: torch.Tensor  # [tokens]

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, head_size], from a query of that shape and a key and value with `spec.kv_heads`."""


class LongRopeBatch(Batch, Protocol):
    """The batch of a model with longrope, whose frequencies depend on how long a sequence is."""

    sequence_lengths: torch.Tensor  # [tokens], counting the tokens that later steps will prefill.


class SegmentedBatch(Batch, Protocol):
    """An encoder's batch, which also tells the first text of a pair from the second."""

    segments: torch.Tensor  # [tokens]

    def attend(
        self,
        spec: AttentionSpec,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`bias`, from `bias_by_distance`, is added to the scaled scores."""


def causal_mask(query_positions: torch.Tensor, key_positions: torch.Tensor, window: int | None) -> torch.Tensor:
    """The causal mask [queries, keys]."""
    distance = query_positions[:, None] - key_positions
    return (distance >= 0) if window is None else (distance >= 0) & (distance < window)


def alibi_bias(slopes: tuple[float, ...], distance: torch.Tensor) -> torch.Tensor:
    """fp32 [..., heads, queries, keys], from the distances [..., queries, keys]."""
    return slope_tensor(slopes, distance.device)[:, None, None] * -distance.unsqueeze(-3)


@cache  # Never freed, since a CUDA graph keeps reading it.
def slope_tensor(slopes: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(slopes, device=device)


class CausalBatch:
    """Equal-length sequences, concatenated, with causal attention and no KV cache."""

    def __init__(self, sequences: int, length: int, device: torch.device | str = "cpu") -> None:
        self._length = length
        self.positions = torch.arange(length, device=device).repeat(sequences)
        self.sequence_lengths = torch.full_like(self.positions, length)

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query, key, value = (x.unflatten(0, (-1, self._length)).transpose(1, 2) for x in (query, key, value))
        mask, positions = None, self.positions[: self._length]
        if spec.alibi_slopes:
            bias = alibi_bias(spec.alibi_slopes, positions[:, None] - positions).to(query.dtype)
            mask = bias.masked_fill(~causal_mask(positions, positions, spec.window), -torch.inf)
        elif spec.window is not None and spec.window < self._length:
            mask = causal_mask(positions, positions, spec.window)
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=spec.heads != spec.kv_heads
        )
        return output.transpose(1, 2).flatten(0, 1)


class BidirectionalBatch:
    """Variable-length sequences, packed without padding. A token attends to its whole sequence."""

    def __init__(self, lengths: Sequence[int], segments: torch.Tensor) -> None:
        self.segments, self.lengths = segments, lengths
        self.first_rows = torch.tensor([0, *accumulate(lengths[:-1])]).to(segments.device, non_blocking=True)
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(segments.device, non_blocking=True)

    def attend(
        self,
        spec: AttentionSpec,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        output, start = [], 0
        for length, same_length in groupby(self.lengths):
            rows = slice(start, start := start + length * len(list(same_length)))
            q, k, v = (x[rows].unflatten(0, (-1, length)).transpose(1, 2) for x in (query, key, value))
            mask = None if bias is None else bias_matrix(bias, length).to(q.dtype)
            attended = functional.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale)
            output.append(attended.transpose(1, 2).flatten(0, 1))
        return torch.cat(output)
