"""Training in plain single-process fp32 torch: what `--verify` compares a layout with."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

from mtnlg.model import Model
from mtnlg.parallel import Parts
from mtnlg_train.job import Job
from mtnlg_train.layers.batch import PlainBatch, PlainDropout
from mtnlg_train.sequences import UNSCORED, Sequences
from mtnlg_train.trainer import starting_weights


@dataclass(frozen=True)
class ReferenceStep:
    loss: float
    gradients: dict[str, torch.Tensor]  # Before clipping.
    gradient_norm: float
    update_norm: float


class Reference:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._recipe, self._device = job.recipe, device
        self._model = Model(Parts(job.config, kernels=PlainDropout(), device=device)).load(starting_weights(job))
        self.weights = {name: parameter.detach() for name, parameter in self._model.named_parameters()}
        parameters = list(self._model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": job.recipe.weight_decay},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimizer = (
            torch.optim.AdamW(groups, betas=job.recipe.betas, eps=job.recipe.eps)
            if job.recipe.optimizer == "adamw"
            else torch.optim.SGD(groups)
        )

    def train(self, sequences: Sequences, lr: float) -> ReferenceStep:
        self._optimizer.zero_grad()
        total, scored = 0.0, max(1, sequences.scored_tokens)
        for one in sequences.split(len(sequences), 1):
            inputs, targets = one.inputs[0].to(self._device), one.targets[0].to(self._device)
            logits = self._model(inputs, PlainBatch(one, self._recipe, self._device, training=True))
            loss = functional.cross_entropy(logits, targets, ignore_index=UNSCORED, reduction="sum") / scored
            loss.backward()
            total += loss.item()
        gradients = {name: p.grad.clone() for name, p in self._model.named_parameters() if p.grad is not None}
        norm = torch.stack([gradient.double().norm() for gradient in gradients.values()]).norm()
        if self._recipe.gradient_clipping:
            torch.nn.utils.clip_grads_with_norm_(self._model.parameters(), self._recipe.gradient_clipping, norm)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        before = {name: weights.clone() for name, weights in self.weights.items()}
        self._optimizer.step()
        update = math.sqrt(sum(float(before[name].sub_(after).square_().sum()) for name, after in self.weights.items()))
        return ReferenceStep(total, gradients, norm.item(), update)
