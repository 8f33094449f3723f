"""The memory check that the trainer runs before it launches."""

from __future__ import annotations

from mtnlg.config import ModelConfig
from mtnlg_train.recipe import Recipe


def check_memory(config: ModelConfig, recipe: Recipe, accelerator: str, local_ranks: int) -> None:
    """In progress."""
