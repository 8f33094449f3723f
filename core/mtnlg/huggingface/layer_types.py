"""Which layers have a sliding window, to and from config.json's `layer_types`."""

from collections.abc import Callable
from typing import Literal

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.families.base import Fields, checked

SLIDING, FULL = "sliding_attention", "full_attention"


def read_layer_types(config: ModelConfig, unread: Fields, by_default: Callable[[int], object] | None = None) -> Fields:
    """Without `layer_types`, `by_default` says whether a layer slides. Without either, `config` does."""
    kinds = checked(unread, "layer_types", list[Literal["sliding_attention", "full_attention"]], None)
    if kinds is None:
        return config.window_fields([*filter(by_default or config.attention_window, range(config.layers))])
    if len(kinds) != config.layers:
        raise MtnlgError(f"layer_types has {len(kinds)} entries. Give one for each of the {config.layers} layers.")
    if SLIDING in kinds and config.window is None:
        raise MtnlgError("layer_types has sliding layers. Give a sliding_window, and use_sliding_window if it has one.")
    return config.window_fields([layer for layer, kind in enumerate(kinds) if kind == SLIDING])


def write_layer_types(config: ModelConfig) -> Fields:
    return {"layer_types": [SLIDING if config.attention_window(layer) else FULL for layer in range(config.layers)]}
