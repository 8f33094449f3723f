"""Unscaling, clipping, weight decay and the update, on one data rank's flat fp32 partition."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.optim.adamw import adamw

from mtnlg.config import ModelConfig
from mtnlg.parallel.sharding import sharding_table
from mtnlg_train.config.buffer_sizes import UPDATE_ELEMENTS
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.parallel.flat_partition import FlatRange, Partition
from mtnlg_train.parallel.master_weights import FlatState
from mtnlg_train.parallel.process_groups import ProcessGroups
from mtnlg_train.run.loss_scaler import LossScalerState

MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "lamb": ("exp_avg", "exp_avg_sq"), "sgd": ()}
_NORM_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 26}  # On a CPU, what stays in the cache.
VECTOR_ELEMENTS = 64  # A multiple of every device's vector.


class FlatOptimizer:
    """AdamW, LAMB or plain SGD. `spans` says which part of which tensor each run of `master` is.

    A fused kernel may round differently in a vector's tail, and copies of a tensor, which lie at different offsets,
    would drift apart. So it only ever gets whole vectors, and every other operation here rounds once.
    """

    def __init__(
        self, master: FlatState, partition: Partition, config: ModelConfig, recipe: Recipe, groups: ProcessGroups
    ) -> None:
        self.master, self.spans = master, list(partition.spans())
        self.moments = {name: torch.zeros(len(master), device=master.device) for name in MOMENTS[recipe.optimizer]}
        self.gradient_hooks: list[Callable[[torch.Tensor], object]] = []  # Each gets the scaled, unclipped gradient.
        self._frozen = [span.flat for span in self.spans if not sharding_table(config)[span.name].trained]
        matrices, self._matrix_count = _number_matrices(config)
        self._recipe, self._groups, self._runs = recipe, groups, _runs(master, self.spans, matrices)

    @torch.no_grad()
    def step(self, gradient: torch.Tensor, lr: float, counters: LossScalerState) -> float:
        """Returns the gradient's norm, the same on all ranks. If it is not finite, nothing has changed."""
        recipe, scale = self._recipe, counters.loss_scale or 1.0
        for frozen in self._frozen:  # With no gradient and no decay, every optimizer leaves them as they are.
            gradient[frozen] = 0
        for hook in self.gradient_hooks:
            hook(gradient)
        norm = self._norm(gradient) / scale
        if not math.isfinite(norm):
            return norm
        if recipe.gradient_clipping:
            scale *= max(1.0, (norm + 1e-6) / recipe.gradient_clipping)
        if recipe.optimizer == "lamb":
            self._lamb(gradient, lr, scale, counters.updates)
            return norm
        for run, decayed in self._runs:
            weights, grad = self.master[run], gradient[run].to(self.master.device)
            if recipe.weight_decay and decayed:
                torch._foreach_mul_([weights[part.place] for part in decayed], 1 - lr * recipe.weight_decay)
            if moments := [moment[run] for moment in self.moments.values()]:
                self._adam([weights, grad, *moments], lr, scale, counters.updates)
            else:
                weights.sub_(grad * (lr / scale))
            self.master[run] = weights
        return norm

    def _lamb(self, gradient: torch.Tensor, lr: float, scale: float, updates: int) -> None:
        """Adam's step with the decay, scaled for each logical matrix to `lr` times that whole matrix's norm.

        Between the two passes, `gradient` holds the steps, and all ranks add up their parts of the norms.
        """
        device, decay = self.master.device, self._recipe.weight_decay
        squares = torch.zeros(self._matrix_count, 2, dtype=torch.float64, device=device)
        for run, parts in self._runs:
            weights, grad = self.master[run], gradient[run].to(device)
            step = torch.zeros_like(weights)
            self._adam([step, grad, *(moment[run] for moment in self.moments.values())], 1.0, scale, updates)
            for place, matrix, primary in parts:
                step[place].sub_(weights[place] * decay)
                if primary:
                    squares[matrix] += torch.stack([weights[place].square().sum(), step[place].square().sum()])
            gradient[run] = step
        squares = squares.to(self._groups.device)
        self._groups.world.all_reduce(squares)
        ratios = [math.sqrt(weight / step) if weight and step else 1.0 for weight, step in squares.tolist()]
        for run, parts in self._runs:
            weights, step = self.master[run], gradient[run].to(device)
            for place, matrix, _ in parts:
                step[place].mul_(ratios[matrix])
            self.master[run] = weights.add_(step.mul_(lr))

    def _norm(self, gradient: torch.Tensor) -> float:
        """Over the whole model, with each logical parameter counted once. A copy can only make it NaN."""
        squares = [gradient.new_zeros(())]
        for span in self.spans:
            for chunk in gradient[span.flat].split(_NORM_ELEMENTS[gradient.device.type]):
                squares.append(chunk.square().sum() if span.piece.primary else chunk.sum() * 0)
        total = torch.stack(squares).double().sum().to(self._groups.device)
        self._groups.world.all_reduce(total)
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


class _MatrixPart(NamedTuple):
    place: slice  # Within a run.
    matrix: int
    primary: bool


def _number_matrices(config: ModelConfig) -> tuple[dict[str, dict[int, int]], int]:
    """For each parameter, the first row of each logical matrix in it, and that one's number; and how many there are.

    Q, K and V are three, as are gate and up two, and a tied head is the embedding.
    """
    numbers: dict[str, dict[int, int]] = {}
    count = 0
    for name, entry in sharding_table(config).items():
        if entry.tied_to in numbers:
            numbers[name] = numbers[str(entry.tied_to)]
        elif entry.decays:
            rows = accumulate((segment.size for segment in entry.segments[:-1]), initial=0)
            numbers[name] = {row: count + place for place, row in enumerate(rows)}
            count += len(numbers[name])
    return numbers, count


def _runs(
    master: FlatState, spans: list[FlatRange], matrices: dict[str, dict[int, int]]
) -> list[tuple[slice, list[_MatrixPart]]]:
    """The runs that are updated one at a time, each with its parts that belong to matrices, and so decay."""
    size = UPDATE_ELEMENTS[master.device.type]
    found: list[list[_MatrixPart]] = [[] for _ in range(0, len(master), size)]
    for span in (span for span in spans if span.name in matrices):
        flat = span.flat
        matrix = max(number for row, number in matrices[span.name].items() if row <= span.piece.region[0].start)
        for run in range(flat.start // size, math.ceil(flat.stop / size)):
            place = slice(max(0, flat.start - run * size), flat.stop - run * size)
            found[run].append(_MatrixPart(place, matrix, span.piece.primary))
    return [(slice(run * size, (run + 1) * size), parts) for run, parts in enumerate(found)]
