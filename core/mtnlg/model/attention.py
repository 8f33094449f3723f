"""Attention and RoPE. The model is given a `Batch`, and knows nothing of sequences, masks or KV caches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Protocol

import torch
from torch.nn import functional

from mtnlg.config import ModelConfig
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

    @classmethod
    def of(cls, config: ModelConfig, layer: int, tp: int, rank: int) -> AttentionSpec:
        heads, scale, window = heads_of(config, tp, rank), config.attention_scale(layer), config.attention_window(layer)
        return cls(layer, len(heads.query), len(heads.kv), config.head_size, scale, window, heads.query.start)


class Batch(Protocol):
    """The flat tokens of one forward pass: their positions, and how they attend to each other."""

    positions: torch.Tensor  # [tokens]

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, head_size], from a query of that shape and a key and value with `spec.kv_heads`."""


class SegmentedBatch(Batch, Protocol):
    """An encoder's batch, which also tells the first text of a pair from the second."""

    segments: torch.Tensor  # [tokens]


def causal_mask(query_positions: torch.Tensor, key_positions: torch.Tensor, window: int | None) -> torch.Tensor:
    """The causal mask [queries, keys]."""
    distance = query_positions[:, None] - key_positions
    return (distance >= 0) if window is None else (distance >= 0) & (distance < window)


class CausalBatch:
    """Equal-length sequences, concatenated, with causal attention and no KV cache."""

    def __init__(self, sequences: int, length: int, device: torch.device | str = "cpu") -> None:
        self._length = length
        self.positions = torch.arange(length, device=device).repeat(sequences)

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query, key, value = (x.unflatten(0, (-1, self._length)).transpose(1, 2) for x in (query, key, value))
        mask = None
        if spec.window is not None and spec.window < self._length:
            mask = causal_mask(self.positions[: self._length], self.positions[: self._length], spec.window)
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=spec.heads != spec.kv_heads
        )
        return output.transpose(1, 2).flatten(0, 1)


class BidirectionalBatch:
    """Variable-length sequences, packed without padding. A token attends to its whole sequence."""

    def __init__(self, lengths: Sequence[int], segments: torch.Tensor) -> None:
        self.segments, self.lengths = segments, lengths
        self.first_rows = torch.tensor([0, *accumulate(lengths[:-1])], device=segments.device)
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(segments.device)

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        output, start = [], 0
        for length, same_length in groupby(self.lengths):
            rows = slice(start, start := start + length * len(list(same_length)))
            q, k, v = (x[rows].unflatten(0, (-1, length)).transpose(1, 2) for x in (query, key, value))
            attended = functional.scaled_dot_product_attention(q, k, v, scale=spec.scale)
            output.append(attended.transpose(1, 2).flatten(0, 1))
        return torch.cat(output)


@lru_cache(maxsize=16)
def rope_frequencies(config: ModelConfig, device: torch.device | str = "cpu") -> torch.Tensor:
    """RoPE's inverse frequencies, one per rotated pair. Not a module buffer, which would be cast to 16 bits."""
    size = config.rotary_size or config.head_size
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, size, 2).float() / size)
    scaling = config.rope_scaling
    if scaling is not None and scaling.kind == "linear":
        frequencies = frequencies / scaling.factor
    elif scaling is not None and scaling.kind == "yarn":
        # The pairs that make so many periods within the original context.
        first, last = (
            size * math.log(scaling.original_context / (periods * 2 * math.pi)) / (2 * math.log(config.rope_theta))
            for periods in (scaling.high_frequency_factor, scaling.low_frequency_factor)
        )
        first, last = max(math.floor(first), 0), min(math.ceil(last), size - 1)
        scaled = ((torch.arange(size // 2) - first) / (last - first or 1e-3)).clamp(0, 1)
        frequencies = torch.lerp(frequencies, frequencies / scaling.factor, scaled)
    elif scaling is not None and scaling.kind == "llama3":
        periods = frequencies * scaling.original_context / (2 * math.pi)
        low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
        kept = ((periods - low) / (high - low)).clamp(0, 1) if high > low else (periods > low).float()
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
    return frequencies.to(device)


def apply_rope(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    """Rotate each pair (i, i + pairs) of [tokens, heads, head_size] by `angles` [tokens, pairs]. The rest is kept."""
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    pairs = angles.shape[-1]
    first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(heads.dtype)
