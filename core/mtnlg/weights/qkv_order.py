"""The interleaved row order of the fused QKV weight in Megatron and GPT-NeoX."""

from __future__ import annotations

from mtnlg.config import ModelConfig


def qkv_by_group(config: ModelConfig) -> list[range]:
    """Our rows in their order: each KV head's queries, then its key, then its value."""
    size = config.head_size
    queries, keys = config.heads * size, config.kv_heads * size
    parts = ((0, queries // config.kv_heads), (queries, size), (queries + keys, size))
    return [
        range(start + group * rows, start + (group + 1) * rows)
        for group in range(config.kv_heads)
        for start, rows in parts
    ]
