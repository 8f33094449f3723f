"""DeepSpeed's pipeline engine with ZeRO-1. No other module imports DeepSpeed or touches its private parts."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn

from mtnlg.sharding import HEAD_OUTPUT, sharding_table
from mtnlg_train.copies import tied_across_stages
from mtnlg_train.grid import Grid
from mtnlg_train.partition import Fragment
from mtnlg_train.recipe import Recipe
from mtnlg_train.stage import StageModule

MicroBatch = tuple[torch.Tensor, tuple[torch.Tensor, ...]]  # The first stage's input, and the loss's labels.
LossFunction = Callable[[torch.Tensor, tuple[torch.Tensor, ...]], torch.Tensor]

_BUCKET_ELEMENTS = {"cpu": 5_000_000, "cuda": 200_000_000}


class _OwnStage(PipelineModule):
    """A pipeline with one layer a stage, so that the sharding table, not DeepSpeed, divides the model."""

    def __init__(self, stage: StageModule, loss: LossFunction, grid: Grid) -> None:
        layout, config = grid.layout, stage.parts.config
        super().__init__(
            [stage if index == grid.pp_rank else nn.Identity() for index in range(layout.pp)],
            topology=PipeModelDataParallelTopology(num_pp=layout.pp, num_mp=layout.tp, num_dp=layout.dp),
            loss_fn=loss,
            partition_method="uniform",
        )
        self._ties = []
        if tied_across_stages(config, HEAD_OUTPUT, layout.pp):
            pair = grid.group_of(grid.ranks[[0, -1]].flatten(1).T)
            self._ties = [
                (p, pair) for name, p in stage.named_parameters() if tied_across_stages(config, name, layout.pp)
            ]

    def get_tied_weights_and_groups(self) -> list[tuple[nn.Parameter, dist.ProcessGroup | None]]:
        return self._ties


class Pipeline:
    """Runs micro-batches through the stages. Losses and gradients are means over micro-batches and data ranks."""

    def __init__(
        self, stage: StageModule, loss: LossFunction, optimizer: torch.optim.Optimizer, recipe: Recipe, grid: Grid
    ) -> None:
        # On a CPU, start-up would compile this operator, which training never calls.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings(
            "ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning
        )  # DeepSpeed's calls.
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
        for name, parameter in stage.named_parameters():
            # DeepSpeed skips a step when its own norm is not finite. This makes that norm see every shard.
            vars(parameter)["tensor_model_parallel"] = sharding_table(stage.parts.config)[name].axis is not None
        with redirect_stdout(io.StringIO()):
            self._engine, *_ = deepspeed.initialize(
                model=_OwnStage(stage, loss, grid), optimizer=optimizer, config=_settings(recipe, grid.device)
            )

    @staticmethod
    def fragment(parameter: nn.Parameter) -> Fragment:
        mapping = vars(parameter)["_hp_mapping"]
        if mapping is None:
            return Fragment(range(0), 0)
        own = mapping.lp_fragment_address
        return Fragment(range(own.start, own.start + own.numel), mapping.hp_fragment_address.start)

    def train(self, micro_batches: Sequence[MicroBatch]) -> float:
        return float(self._engine.train_batch(iter(micro_batches)))

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> float:
        """The micro-batches must have the training ones' shape, which the buffers between stages keep."""
        return float(self._engine.eval_batch(iter(micro_batches), num_micro_batches=len(micro_batches)))


def _settings(recipe: Recipe, device: torch.device) -> dict[str, Any]:
    bucket = _BUCKET_ELEMENTS[device.type]
    settings: dict[str, Any] = {
        "train_batch_size": recipe.batch,
        "train_micro_batch_size_per_gpu": recipe.micro_batch,
        "gradient_clipping": 0.0,  # Our optimizer clips: DeepSpeed's norm would count a repeated KV head twice.
        "zero_optimization": {"stage": 1, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket},
        "zero_allow_untested_optimizer": True,
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
    }
    if recipe.precision == "bf16":
        settings |= {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    return settings
