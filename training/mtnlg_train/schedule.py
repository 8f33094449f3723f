"""The learning rate: a linear warm-up, then half a cosine."""

from __future__ import annotations

import math

from mtnlg_train.recipe import Recipe


def learning_rate(recipe: Recipe, step: int) -> float:
    """Steps count from 1. The rate is `lr` at the end of the warm-up, and `min_lr` at step `steps`."""
    assert recipe.warmup_steps is not None and recipe.min_lr is not None
    peak = max(1, recipe.warmup_steps)
    if step <= peak:
        return recipe.lr * step / peak
    progress = (step - peak) / (recipe.steps - peak)
    return recipe.min_lr + (recipe.lr - recipe.min_lr) * (1 + math.cos(math.pi * progress)) / 2
