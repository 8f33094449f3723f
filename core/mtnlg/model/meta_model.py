"""A model without some of its matrices, for those who keep them in another form or nowhere."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from mtnlg.config import ModelConfig
from mtnlg.model.linear import Linear, ModelContext
from mtnlg.model.transformer import Model
from mtnlg.parallel.layout import Stage


@dataclass(frozen=True, kw_only=True)
class _MetaContext(ModelContext):
    left_out: Callable[[str], bool]

    def parameter(self, name: str) -> nn.Parameter:
        return nn.Parameter(torch.empty(0, device="meta")) if self.left_out(name) else super().parameter(name)


def meta_model(
    model_ctx: ModelContext, stage: Stage, left_out: Callable[[str], bool]
) -> tuple[Model, dict[str, Linear]]:
    """An unfilled model, and by their weights' names the layers that have none: each needs new `ops`."""
    model = Model(_MetaContext(**vars(model_ctx), left_out=left_out), stage)
    layers = {f"{layer.name}.weight": layer for layer in model.modules() if isinstance(layer, Linear)}
    emptied = {name: layer for name, layer in layers.items() if left_out(name)}
    for layer in emptied.values():
        layer.register_parameter("weight", None)
    return model, emptied


def without_tasks(config: ModelConfig) -> ModelConfig:
    """What a back end loads. It stops at an encoder's final states, and the engine runs the tasks' layers."""
    return config.model_copy(update={"tasks": (), "pooler": None, "labels": (), "multi_label": False})
