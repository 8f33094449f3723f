"""The size of the KV cache, for the server's memory budget and the planner. Importing it does not import torch."""

from __future__ import annotations

from mtnlg.config import ModelConfig
from mtnlg.parallel.layout import heads_of

_ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 1}
_SCALE_BYTES = 4  # An int8 key or value has an fp32 scale.


def kv_token_bytes(config: ModelConfig, dtype: str, tp: int = 1) -> int:
    """One token's keys and values in one layer, on the first tensor rank, which has the most heads."""
    head_bytes = config.head_size * _ELEMENT_BYTES[dtype] + (_SCALE_BYTES if dtype == "int8" else 0)
    return 2 * len(heads_of(config, tp, 0).kv) * head_bytes
