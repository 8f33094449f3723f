"""Clipping, weight decay and the update, on one data rank's flat fp32 partition."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from mtnlg.group import TensorGroup
from mtnlg_train.partition import Partition
from mtnlg_train.recipe import Recipe

MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}
_CHUNK_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 24}  # On a CPU, what stays in the cache through all the passes.


class FlatOptimizer(torch.optim.Optimizer):
    """AdamW or plain SGD. DeepSpeed replaces the one parameter group by the flat partition; `bind` then describes it.

    Every operation here rounds once. torch's fused ones may round differently in a vector's tail, and copies of a
    tensor, which lie at different offsets, would drift apart.
    """

    def __init__(self, parameters: Iterable[torch.nn.Parameter], recipe: Recipe) -> None:
        super().__init__(parameters, {"lr": recipe.lr})
        self._recipe = recipe
        self.gradient_hooks: list[Callable[[torch.Tensor], object]] = []  # Each gets the gradient before clipping.
        self.prepare(0, 0.0)

    def bind(self, partition: Partition, world: TensorGroup) -> None:
        (self.master,) = self.param_groups[0]["params"]
        self.moments = {name: torch.zeros_like(self.master) for name in MOMENTS[self._recipe.optimizer]}
        self._world = world
        self._chunk = _CHUNK_ELEMENTS[self.master.device.type]
        self._counted = [span.flat for span in partition.spans() if span.piece.primary]
        self._decayed = [span.flat for span in partition.spans() if len(span.piece.region) > 1]

    def prepare(self, step: int, lr: float) -> None:
        """Set up the next update. `gradient_norm` stays NaN if it does not take place."""
        self._step, self._lr, self.gradient_norm = step, lr, math.nan

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        recipe, gradient = self._recipe, self.master.grad
        for hook in self.gradient_hooks:
            hook(gradient)
        self.gradient_norm = self._norm(gradient)
        if not math.isfinite(self.gradient_norm):
            return
        scale = min(1.0, recipe.gradient_clipping / (self.gradient_norm + 1e-6)) if recipe.gradient_clipping else 1.0
        if recipe.weight_decay:
            for run in self._decayed:
                self.master[run].mul_(1 - self._lr * recipe.weight_decay)
        tensors = (self.master, gradient, *self.moments.values())
        for weights, slope, *moments in zip(*(tensor.split(self._chunk) for tensor in tensors), strict=True):
            clipped = slope * scale
            weights.sub_(self._adam(clipped, *moments) if moments else clipped.mul_(self._lr))

    def _norm(self, gradient: torch.Tensor) -> float:
        """Over the whole model, with each logical parameter counted once."""
        total = gradient.new_zeros((), dtype=torch.float64)
        for run in self._counted:
            for chunk in gradient[run].split(self._chunk):
                total += chunk.square().sum()
        self._world.all_reduce(total)
        return total.sqrt().item()

    def _adam(self, gradient: torch.Tensor, mean: torch.Tensor, square: torch.Tensor) -> torch.Tensor:
        beta1, beta2 = self._recipe.betas
        mean.mul_(beta1).add_(gradient * (1 - beta1))
        square.mul_(beta2).add_(gradient.square_().mul_(1 - beta2))
        spread = square.sqrt().mul_((1 - beta2**self._step) ** -0.5).add_(self._recipe.eps)
        return (mean / spread).mul_(self._lr / (1 - beta1**self._step))
