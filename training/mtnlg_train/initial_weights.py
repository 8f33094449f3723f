"""The weights that a new run begins with."""

from __future__ import annotations

import torch

from mtnlg.parallel.regions import Region
from mtnlg.parallel.sharding import ParamSpec
from mtnlg.weights.base import InitialWeights, Weights
from mtnlg_train.config.encoder_tasks import new_parameters
from mtnlg_train.job import Job


def initial_weights(job: Job) -> Weights:
    initial = InitialWeights(job.config, job.recipe.seed)
    if job.source is None:
        return initial
    new = new_parameters(job.source.config, job.config)
    return _WithNewHeads(job.source.weights(), initial, set(new)) if new else job.source.weights()


class _WithNewHeads(Weights):
    def __init__(self, trained: Weights, initial: Weights, new: set[str]) -> None:
        super().__init__(initial.config)
        self._sources = {name: initial if name in new else trained for name in self.table}

    def _dtype(self, entry: ParamSpec, state: str) -> torch.dtype:
        return self._sources[entry.name].dtype(entry.name, state)

    def _fill(self, entry: ParamSpec, state: str, region: Region, out: torch.Tensor) -> None:
        out.copy_(self._sources[entry.name].read(entry.name, region, state))
