"""One rank's share of a model in training."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mtnlg.errors import MtnlgError
from mtnlg.layout import stage_of
from mtnlg.loss import token_losses
from mtnlg.parallel import Parts
from mtnlg.weights import WEIGHT, InitialWeights, Weights
from mtnlg_data.blend import SampleId
from mtnlg_train.copies import GradientLeveller
from mtnlg_train.deepspeed_pipeline import MicroBatch, Pipeline
from mtnlg_train.devices import DTYPES, linear_kernel
from mtnlg_train.grid import Grid
from mtnlg_train.job import Job
from mtnlg_train.optimizer import FlatOptimizer
from mtnlg_train.partition import Partition
from mtnlg_train.sequences import UNSCORED, Sequences
from mtnlg_train.stage import StageModule


@dataclass(frozen=True)
class StepResult:
    loss: float
    gradient_norm: float
    skipped: bool = False  # The loss or a gradient was not finite, and no rank changed anything.
    loss_scale: float | None = None  # In fp16, for the next step.


def starting_weights(job: Job) -> Weights:
    return job.source.weights() if job.source else InitialWeights(job.config, job.recipe.seed)


class Trainer:
    """All ranks must call each method together."""

    def __init__(self, job: Job, grid: Grid) -> None:
        recipe, dtype = job.recipe, DTYPES[job.recipe.precision]
        self.grid, self._micro_batch = grid, recipe.micro_batch
        self.parts = Parts(job.config, grid.tensor, linear_kernel(grid.device, dtype), dtype, grid.device)
        stage = stage_of(job.config, recipe.pp, grid.pp_rank)
        self._module = StageModule(self.parts, stage, recipe.micro_batch, job.context)
        self.parameters = dict(self._module.named_parameters())
        self.optimizer = FlatOptimizer(self.parameters.values(), recipe)
        self._pipeline = Pipeline(self._module, self._loss, self.optimizer, recipe, grid)
        fragments = {name: Pipeline.fragment(parameter) for name, parameter in self.parameters.items()}
        self.partition = Partition(self.parts, fragments, grid.data)
        self.optimizer.bind(self.partition, grid.world)
        self.optimizer.gradient_hooks.append(GradientLeveller(self.parts, self.parameters, self.partition, grid).level)
        self.states = {WEIGHT: self.optimizer.master, **self.optimizer.moments}
        self._load(starting_weights(job), list(self.states) if job.saved else [WEIGHT])

    def share_of(self, samples: Sequence[SampleId]) -> Sequence[SampleId]:
        return samples[self.grid.dp_rank :: self.grid.layout.dp]

    def train(self, sequences: Sequences, step: int, lr: float) -> StepResult:
        self.optimizer.prepare(step, lr)
        loss = self._pipeline.train(self._micro_batches(sequences))
        return StepResult(loss, self.optimizer.gradient_norm)

    def evaluate(self, sequences: Sequences) -> float:
        """The mean loss. Data ranks may have different numbers of sequences, or none."""
        return self._pipeline.evaluate(self._micro_batches(sequences))

    def _micro_batches(self, sequences: Sequences) -> list[MicroBatch]:
        """Equally many on each data rank, padded with unscored sequences where need be."""
        rows, scored = len(sequences.inputs), int((sequences.targets != UNSCORED).sum())
        counts = self.grid.data.all_gather(torch.tensor([rows, scored], device=self.grid.device))
        count = math.ceil(int(counts[:, 0].max()) / self._micro_batch)
        padding = (0, 0, 0, count * self._micro_batch - rows)
        inputs = torch.nn.functional.pad(sequences.inputs, padding).reshape(count, -1)
        targets = torch.nn.functional.pad(sequences.targets, padding, value=UNSCORED).reshape(count, -1)
        # The pipeline takes a mean of micro-batches. This turns it into one division by all the scored tokens.
        scale = torch.tensor(count * self.grid.layout.dp / max(1, int(counts[:, 1].sum())))
        return [(ids, (wanted, scale)) for ids, wanted in zip(inputs, targets, strict=True)]

    def _loss(self, logits: torch.Tensor, labels: tuple[torch.Tensor, ...]) -> torch.Tensor:
        assert self._module.head is not None
        targets, scale = labels
        return token_losses(logits, targets, self._module.head.ids, self.grid.tensor).sum() * scale

    @torch.no_grad()
    def _load(self, weights: Weights, states: Sequence[str]) -> None:
        """The master weights come straight from the source, not through the model's rounded copy."""
        if missing := [state for state in states if state not in weights.states]:
            raise MtnlgError(f"The newest checkpoint has no {missing[0]}. Name it as the model of a new run instead.")
        for name, parameter in self.parameters.items():
            shard = torch.empty(parameter.shape)
            for state in states:
                weights.read_shard(name, self.grid.layout.tp, self.grid.tp_rank, shard, state)
                self.partition.write(name, self.states[state], shard)
                if state == WEIGHT:
                    parameter.copy_(shard)
