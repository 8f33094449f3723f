"""A model's matmul FLOPs, as the Megatron papers count them."""

from __future__ import annotations

from mtnlg.config import ModelConfig
from mtnlg.parallel.layout import attended_keys, layer_weights_used
from mtnlg.parallel.sharding import parameter_count
from mtnlg_train.config.recipe import Recipe


def predicted_fraction(config: ModelConfig, recipe: Recipe) -> float:
    """The fraction of tokens for which the head scores the whole vocabulary."""
    return recipe.mask_fraction * ("mask" in config.tasks) if config.is_encoder else 1.0


def active_parameters(config: ModelConfig) -> int:
    """All but those of the experts that a token does not go to."""
    expert = (2 + config.gated) * config.hidden * config.expert_width
    return parameter_count(config) - len(config.expert_layers) * (config.experts - config.experts_per_token) * expert


def model_flops_per_token(config: ModelConfig, recipe: Recipe) -> int:
    """Forward and backward. Attention counts in full despite the causal mask, and recomputation does not count."""
    layers, context = range(config.layers), recipe.context or config.context
    linear = sum(layer_weights_used(config, layer) for layer in layers)
    keys = sum(attended_keys(context, config.attention_window(layer)) for layer in layers)
    projections = 2 * config.hidden * (config.embedding_size or 0)
    head = (config.embedding_size or config.hidden) * (config.vocab + config.hidden * config.is_encoder)
    attention = 2 * keys * config.heads * config.head_size
    return 6 * round(linear + projections + attention + predicted_fraction(config, recipe) * head)
