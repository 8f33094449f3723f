"""Rotary position embeddings, with each kind of scaling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import torch

from mtnlg.config import ModelConfig, RopeScaling


@dataclass(frozen=True)
class RopeSpec:
    """One layer's RoPE. Layers with equal specs can share a table."""

    size: int  # How many of a head's features are rotated.
    theta: float
    scaling: RopeScaling | None

    @classmethod
    def of(cls, config: ModelConfig, layer: int) -> RopeSpec | None:
        if config.positions != "rotary" or layer in config.nope_layers:
            return None
        size = config.rotary_size or config.head_size
        if config.window_rope_theta and config.attention_window(layer):
            return cls(size, config.window_rope_theta, None)
        return cls(size, config.rope_theta, config.rope_scaling)

    @property
    def magnitude(self) -> float:
        """What the cosines and sines are multiplied by."""
        return self.scaling.attention_factor if self.scaling else 1.0

    @property
    def long_above(self) -> int | None:
        return self.scaling.long_above if self.scaling else None


@cache  # Never freed, since a CUDA graph keeps reading it.
def rope_frequencies(spec: RopeSpec, device: torch.device | str = "cpu", long: bool = False) -> torch.Tensor:
    """The inverse frequencies, one per rotated pair. Not a module buffer, which would be cast to 16 bits."""
    size, scaling = spec.size, spec.scaling
    frequencies = 1.0 / spec.theta ** (torch.arange(0, size, 2).float() / size)
    if scaling is not None and scaling.kind == "linear":
        frequencies = frequencies / scaling.factor
    elif scaling is not None and scaling.kind == "longrope":
        frequencies = frequencies / torch.tensor(scaling.long_factors if long else scaling.short_factors)
    elif scaling is not None and scaling.kind == "yarn":
        # The pairs that make so many periods within the original context.
        first, last = (
            size * math.log(scaling.original_context / (periods * 2 * math.pi)) / (2 * math.log(spec.theta))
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


def rope_cos_sin(
    spec: RopeSpec, positions: torch.Tensor, sequence_lengths: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each fp32 [tokens, pairs]. Only longrope needs the length of each token's sequence."""
    frequencies = rope_frequencies(spec, positions.device)
    if spec.long_above is not None:
        assert sequence_lengths is not None
        is_long = sequence_lengths[:, None] > spec.long_above
        frequencies = torch.where(is_long, rope_frequencies(spec, positions.device, long=True), frequencies)
    angles = positions[:, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return (cos, sin) if spec.magnitude == 1 else (cos * spec.magnitude, sin * spec.magnitude)


def apply_rope(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate each pair (i, i + pairs) of [tokens, heads, head_size]. The rest is kept."""
    cos, sin, pairs = cos[:, None], sin[:, None], cos.shape[-1]
    first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(heads.dtype)
