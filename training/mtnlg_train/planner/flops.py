"""A model's matmul FLOPs, as the Megatron papers count them."""

from __future__ import annotations

from mtnlg.config import ModelConfig
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.planner.shapes import widths_of


def predicted_fraction(config: ModelConfig, recipe: Recipe) -> float:
    """The fraction of tokens for which the head scores the whole vocabulary."""
    return recipe.mask_fraction * ("mask" in config.tasks) if config.is_encoder else 1.0


def model_flops_per_token(config: ModelConfig, recipe: Recipe) -> int:
    """Forward and backward. Attention counts in full despite the causal mask, and recomputation does not count."""
    linear = sum(inputs * outputs for inputs, outputs in widths_of(config, 1).matmuls(config.hidden))
    attention = 2 * (recipe.context or config.context) * config.heads * config.head_size
    head = predicted_fraction(config, recipe) * config.hidden * (config.vocab + config.hidden * config.is_encoder)
    return 6 * (config.layers * (linear + attention) + round(head))
