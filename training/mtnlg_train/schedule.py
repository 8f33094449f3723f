"""The learning rate: a linear warm-up, then half a cosine."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mtnlg_train.recipe import Recipe


@dataclass(frozen=True)
class StepPlan:
    batch: int  # Sequences, over all data ranks.
    lr: float
    tokens: int  # So far, this step's included.
    is_last: bool  # Of this launch.


def plan_step(recipe: Recipe, step: int, tokens_before: int) -> StepPlan:
    assert recipe.context
    tokens = tokens_before + recipe.batch * recipe.context
    return StepPlan(recipe.batch, learning_rate(recipe, step), tokens, step >= recipe.last_step)


def learning_rate(recipe: Recipe, step: int) -> float:
    """Steps count from 1. The rate is `lr` at the end of the warm-up, and `min_lr` at step `steps`."""
    assert recipe.warmup_steps is not None and recipe.min_lr is not None
    peak = max(1, recipe.warmup_steps)
    if step <= peak:
        return recipe.lr * step / peak
    progress = (step - peak) / (recipe.steps - peak)
    return recipe.min_lr + (recipe.lr - recipe.min_lr) * (1 + math.cos(math.pi * progress)) / 2
