"""Unscaling, clipping, weight decay and the update, on one data rank's flat fp32 partition."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.optim.adamw import adamw

from mtnlg_train.buffer_sizes import UPDATE_ELEMENTS
from mtnlg_train.counters import Counters
from mtnlg_train.grid import Grid
from mtnlg_train.partition import Partition, Span
from mtnlg_train.recipe import Recipe
from mtnlg_train.split_master import FlatState

MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}
_NORM_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 26}  # On a CPU, what stays in the cache.
VECTOR_ELEMENTS = 64  # A multiple of every device's vector.


class FlatOptimizer:
    """AdamW or plain SGD. `spans` says which part of which tensor each run of `master` is.

    A fused kernel may round differently in a vector's tail, and copies of a tensor, which lie at different offsets,
    would drift apart. So it only ever gets whole vectors, and every other operation here rounds once.
    """

    def __init__(self, master: FlatState, partition: Partition, recipe: Recipe, grid: Grid) -> None:
        self.master, self.spans = master, list(partition.spans())
        self.moments = {name: torch.zeros(len(master), device=master.device) for name in MOMENTS[recipe.optimizer]}
        self.gradient_hooks: list[Callable[[torch.Tensor], object]] = []  # Each gets the scaled, unclipped gradient.
        self._recipe, self._grid, self._runs = recipe, grid, _runs(master, self.spans)

    @torch.no_grad()
    def step(self, gradient: torch.Tensor, lr: float, counters: Counters) -> float:
        """Returns the gradient's norm, the same on all ranks. If it is not finite, nothing has changed."""
        recipe, scale = self._recipe, counters.loss_scale or 1.0
        for hook in self.gradient_hooks:
            hook(gradient)
        norm = self._norm(gradient) / scale
        if not math.isfinite(norm):
            return norm
        if recipe.gradient_clipping:
            scale *= max(1.0, (norm + 1e-6) / recipe.gradient_clipping)
        for run, decayed in self._runs:
            weights, slope = self.master[run], gradient[run].to(self.master.device)
            if recipe.weight_decay and decayed:
                torch._foreach_mul_([weights[part] for part in decayed], 1 - lr * recipe.weight_decay)
            if moments := [moment[run] for moment in self.moments.values()]:
                self._adam([weights, slope, *moments], lr, scale, counters.updates)
            else:
                weights.sub_(slope * (lr / scale))
            self.master[run] = weights
        return norm

    def _norm(self, gradient: torch.Tensor) -> float:
        """Over the whole model, with each logical parameter counted once. A copy can only make it NaN."""
        squares = [gradient.new_zeros(())]
        for span in self.spans:
            for chunk in gradient[span.flat].split(_NORM_ELEMENTS[gradient.device.type]):
                squares.append(chunk.square().sum() if span.piece.primary else chunk.sum() * 0)
        total = torch.stack(squares).double().sum().to(self._grid.device)
        self._grid.world.all_reduce(total)
        return total.sqrt().item()

    def _adam(self, tensors: list[torch.Tensor], lr: float, scale: float, updates: int) -> None:
        """`tensors` are the weights, the gradient times `scale`, and the moments."""
        tail = len(tensors[0]) % VECTOR_ELEMENTS
        body = len(tensors[0]) - tail
        padded = [functional.pad(tensor[body:], (0, VECTOR_ELEMENTS - tail)) for tensor in tensors]
        weights, gradients, means, squares = (
            [last, tensor[:body]] if body else [last] for tensor, last in zip(tensors, padded, strict=True)
        )
        adamw(
            weights,
            gradients,
            means,
            squares,
            [],
            [last.new_full((), updates) for last in weights],
            fused=True,
            grad_scale=weights[0].new_full((), scale),
            amsgrad=False,
            beta1=self._recipe.betas[0],
            beta2=self._recipe.betas[1],
            lr=lr,
            weight_decay=0.0,
            eps=self._recipe.eps,
            maximize=False,
        )
        for tensor, last in zip(tensors, padded, strict=True):
            tensor[body:] = last[:tail]


def _runs(master: FlatState, spans: list[Span]) -> list[tuple[slice, list[slice]]]:
    """The runs that are updated one at a time, each with its parts that belong to matrices, and so decay."""
    size = UPDATE_ELEMENTS[master.device.type]
    decayed: list[list[slice]] = [[] for _ in range(0, len(master), size)]
    for flat in (span.flat for span in spans if len(span.piece.region) > 1):
        for run in range(flat.start // size, math.ceil(flat.stop / size)):
            decayed[run].append(slice(max(0, flat.start - run * size), flat.stop - run * size))
    return [(slice(run * size, (run + 1) * size), parts) for run, parts in enumerate(decayed)]
