"""The arithmetic in a model's matrix products, as the Megatron papers count it."""

from __future__ import annotations

from mtnlg.config import ModelConfig
from mtnlg_train.config.recipe import Recipe


def block_products(config: ModelConfig) -> list[tuple[int, int]]:
    """The inputs and outputs of a block's linear layers: QKV, attention output, MLP up and MLP down."""
    query, kv = config.heads * config.head_size, config.kv_heads * config.head_size
    up = config.ffn * (2 if config.gated else 1)
    return [(config.hidden, query + 2 * kv), (query, config.hidden), (config.hidden, up), (config.ffn, config.hidden)]


def predicted_share(config: ModelConfig, recipe: Recipe) -> float:
    """The share of tokens for which the head scores the whole vocabulary."""
    return recipe.mask_fraction * ("mask" in config.tasks) if config.is_encoder else 1.0


def model_flops_per_token(config: ModelConfig, recipe: Recipe) -> int:
    """Forward and backward. Attention counts the whole square, and recomputation counts for nothing."""
    linear = sum(inputs * outputs for inputs, outputs in block_products(config))
    attention = 2 * (recipe.context or config.context) * config.heads * config.head_size
    head = predicted_share(config, recipe) * config.hidden * (config.vocab + config.hidden * config.is_encoder)
    return 6 * (config.layers * (linear + attention) + round(head))
