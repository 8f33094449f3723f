"""The arithmetic in a model's matrix products, as the Megatron papers count it."""

from __future__ import annotations

from mtnlg.config import ModelConfig


def block_products(config: ModelConfig) -> list[tuple[int, int]]:
    """The inputs and outputs of a block's linear layers: QKV, attention output, MLP up and MLP down."""
    query, kv = config.heads * config.head_size, config.kv_heads * config.head_size
    up = config.ffn * (2 if config.gated else 1)
    return [(config.hidden, query + 2 * kv), (query, config.hidden), (config.hidden, up), (config.ffn, config.hidden)]


def model_flops_per_token(config: ModelConfig, context: int) -> int:
    """Forward and backward. Attention counts the whole square, and recomputation counts for nothing."""
    linear = sum(inputs * outputs for inputs, outputs in block_products(config))
    attention = 2 * context * config.heads * config.head_size
    return 6 * (config.layers * (linear + attention) + config.vocab * config.hidden)
